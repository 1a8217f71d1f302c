# Baguan as published at 0.25° (its Tables 3 and 4). docs/papers.md says where we had to choose.
recipe: baguan
root: baguan-0p25
variables: [z, u, v, t, q, t2m, u10, v10, msl]
statics: [lsm, z_surface, anor, isor, cl, slt]
step_hours: 1
coarse: {source: cds, resolution: 0.25}
periods: {train: 1979/2015, validation: 2016/2017, test: 2018}

forecaster:
  network: {patch: 8, overlap: 0, width: 2048, depth: 16, heads: 16, token_width: 2048, calendar: none, increments: state}
  pretrain: &pretrain
    steps: 250000
    batch: 24
    optimiser: adamw
    learning_rate: 5.0e-4
    final_learning_rate: 0
    schedule: cosine
    warmup: 0.16
    betas: [0.9, 0.95]
    weight_decay: 0.05
    validations: 100
    validation_samples: 64
    keep: last
  finetune: &finetune
    <<: *pretrain
    steps: 70000
    batch: 8
    learning_rate: 2.0e-5
    warmup: 0.142857
    betas: [0.9, 0.99]
    weight_decay: 1.0e-5
    validations: 35
  rollout: {<<: *finetune, steps: 2000, learning_rate: 2.0e-6, schedule: constant, warmup: 0, validations: 10}

baguan:
  decoder: {width: 1024, depth: 4, heads: 8, shortcut: false}
  leads: [1, 6, 24]
  iterations: {1: 5, 6: 3, 24: 7}
  regional: {<<: *finetune, learning_rate: 2.0e-4}
  interleaved: *finetune
  subseasonal: {<<: *finetune, steps: 5000, keep: best}

evaluate: {max_lead_hours: 168, block_days: 10}
runtime: {micro_batch: 1, checkpoint_seconds: 1800, ranks: auto, parallel: fsdp, recompute: true}
