# Model sizes and steps for two CPU cores, on any small grid. Every other config starts from these values.
seed: 0

superres:
  network:
    width: 48
    depths: [2]
    heads: 3
    window: 4
    learned_channels: 6
    detail_channels: 8
    hour_of_day: true
  tile: 8
  overlap: 0.25
  trunk_steps: 0
  steps: 1200
  batch: 16
  optimiser: muon
  learning_rate: 6.0e-3
  final_learning_rate: 1.0e-5
  schedule: cosine
  warmup: 0.03
  betas: [0.9, 0.99]
  weight_decay: 0.05
  clip: 1.0
  validations: 10
  validation_samples: 512
  keep: best

synthesis:
  precision: grib

forecaster:
  history: 2
  network:
    patch: auto
    max_tokens: 100
    overlap: 0.34
    width: 96
    depth: 4
    heads: 4
    window: [8, 12]
    token_width: 96
    group_queries: 1
    ensemble_queries: 1
    drop_path: 0
    calendar: harmonics
    increments: own
    last_row: pad
    stem: true
    prenorm: true
    conditioned: true
    mlp_ratio: 2
    synthetic_offset: true
  partitions: 1
  pretrain: &single_step
    steps: 400
    batch: 16
    optimiser: muon
    learning_rate: 6.0e-3
    final_learning_rate: 1.0e-5
    schedule: cosine
    warmup: 0.05
    betas: [0.9, 0.95]
    weight_decay: 0.1
    clip: 1.0
    validations: 10
    validation_samples: 256
    keep: best
  finetune:
    <<: *single_step
    steps: 6000
    learning_rate: 5.0e-3
  rollout:
    <<: *single_step
    steps: 1200
    learning_rate: 2.0e-4
    validations: 2
    validation_samples: 512
    horizon: 12
    buffer: 4

ensemble:
  <<: *single_step
  members: 0
  steps: 1600
  batch: 8
  learning_rate: 7.0e-4
  validations: 2
  validation_samples: 96
  keep: last
  unroll: 6
  single_steps: 0.8
  horizon: 12

baguan:
  decoder: {width: 96, depth: 1, heads: 4, shortcut: true}
  pretraining: siamese
  mask_ratio: 0.75
  leads: [6, 24]
  iterations: {1: 5, 6: 4, 24: 3}
  members: 6
  extra_steps: 9
  downstream: []
  regional: {<<: *single_step, steps: 800, validation_samples: 128}
  interleaved: {<<: *single_step, steps: 300, learning_rate: 2.0e-3, validations: 3, validation_samples: 64}
  subseasonal: {<<: *single_step, steps: 150, learning_rate: 1.0e-3, validations: 15}

for_baguan:
  forecaster:
    history: 1
    network:
      {overlap: 0.25, depth: 3, stem: false, prenorm: false, conditioned: false, mlp_ratio: 4, synthetic_offset: false}
    finetune: {steps: 1100, learning_rate: 6.0e-3}
    rollout: {steps: 120, learning_rate: 7.0e-4, validations: 3, validation_samples: 96}

evaluate:
  period: test
  max_lead_hours: 72
  block_days: 4
  pictured: [t2m, msl, u10, z_500, q_850]
  extremes:
    moist: {variable: q_850, above: 0.014}
    hot: {variable: t2m, above: 90%}
    cold: {variable: t2m, below: 10%}
    low: {variable: z_850, below: 13500}

runtime:
  device: auto
  micro_batch: null
  memory_gb: 4
  checkpoint_seconds: 10
  replay_checkpoint_gb: 8
