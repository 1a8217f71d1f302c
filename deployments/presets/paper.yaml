# BaguanHR as published (its Tables 2 to 4), for 32 GPUs. docs/papers.md says where we had to choose.
root: baguan-paper
variables: [z, u, v, t, q, t2m, d2m, u10, v10, u100, v100, msl, sp, tcc, lcc, sst, tcw, tcwv, ssrd, fdir, tp1h, tp6h]
levels: [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
statics: [lsm, z_surface, anor, isor, cl, slt]
coarse: {source: cds, resolution: 0.25}
fine: {source: mars, resolution: 0.1}
periods: {synthetic: 2007/2016, train: 2017/2023, superres: 2018/2023, validation: 2024, test: 2025}
seed: 0

superres:
  network:
    width: 384
    depths: [6, 6, 6, 6]
    heads: 12
    window: 12
    learned_channels: 2
    detail_channels: 32
    hour_of_day: false
  tile: 48
  tiles_per_state: 64
  overlap: 0.25
  trunk_steps: 0
  steps: 50000
  batch: 32  # Four on each of eight GPUs.
  optimiser: adamw
  learning_rate: 2.0e-4
  final_learning_rate: 1.0e-8
  schedule: cosine
  warmup: 0
  betas: [0.9, 0.99]
  weight_decay: 1.0e-5
  clip: 1.0
  validations: 25
  validation_samples: 512
  keep: last

synthesis:
  precision: exact

forecaster:
  history: 1
  network:
    patch: 9
    max_tokens: 80000
    overlap: 0
    width: 1536
    depth: 24
    heads: 16
    window: [20, 40]
    token_width: 128
    group_queries: 1
    ensemble_queries: 12
    drop_path: 0.2
    calendar: tables
    increments: state
    last_row: copy
    stem: false
    prenorm: false
    conditioned: false
    mlp_ratio: 4
    synthetic_offset: false
  partitions: 4  # One for each node.
  pretrain: &pretrain
    steps: 250000
    batch: 32
    optimiser: adamw
    learning_rate: 5.0e-4
    final_learning_rate: 1.0e-8
    schedule: cosine
    warmup: 0.02
    betas: [0.9, 0.95]
    weight_decay: 0.05
    clip: 1.0
    validations: 100
    validation_samples: 64
    keep: last
  finetune: &finetune
    <<: *pretrain
    steps: 70000
    learning_rate: 2.0e-5
    betas: [0.9, 0.99]
    weight_decay: 1.0e-5
    validations: 35
  rollout:
    <<: *finetune
    steps: 5000
    learning_rate: 2.0e-6
    schedule: constant
    warmup: 0
    validations: 10
    validation_samples: 32
    horizon: 12
    buffer: 40

# Not in the paper, and off until you set `members`. Two members of one step fill a card of 80 GB.
ensemble:
  <<: *finetune
  members: 0
  steps: 10000
  validations: 10
  validation_samples: 32
  unroll: 1
  single_steps: 0
  horizon: 4

evaluate:
  period: test
  max_lead_hours: 240
  block_days: 10
  physics_levels: [500, 700, 850, 925]

runtime:
  device: auto
  micro_batch: 1
  memory_gb: 4
  checkpoint_seconds: 1800
  replay_checkpoint_gb: 8
  prefetch_gb: 18
  ssd: {}
  ranks: auto
  parallel: fsdp
  recompute: true
