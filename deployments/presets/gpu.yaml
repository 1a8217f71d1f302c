# Model sizes and steps for one GPU of 24 GB or more, on a regional grid of up to a few hundred thousand points.
# Extend it with your own root, variables, sources and periods. These sizes are untuned: see docs/scale.md.
extends: small

superres:
  network: {width: 128, depths: [4, 4], heads: 4, window: 8, detail_channels: 16}
  tile: 24
  tiles_per_state: 8
  trunk_steps: 20000
  steps: 3000
  learning_rate: 2.0e-3

forecaster:
  network:
    max_tokens: 4096
    width: 512
    depth: 12
    heads: 8
    window: [16, 16]
    token_width: 128
    ensemble_queries: 4
    drop_path: 0.1
    stem: false
    mlp_ratio: 4
  pretrain: {steps: 20000, learning_rate: 1.5e-3, validations: 20}
  finetune: {steps: 40000, learning_rate: 1.0e-3, validations: 20}
  rollout: {steps: 5000, learning_rate: 1.0e-4, validations: 5, validation_samples: 96, buffer: 8}

ensemble: {steps: 10000, learning_rate: 2.0e-4, validations: 10}

baguan:
  decoder: {width: 256, depth: 3, heads: 8}
  regional: {steps: 20000, learning_rate: 1.5e-3}
  subseasonal: {steps: 1000, learning_rate: 2.0e-4}

evaluate:
  max_lead_hours: 120

runtime:
  micro_batch: 8
  memory_gb: 16
  ssd: {}
  checkpoint_seconds: 300
