# The whole pipeline in a few minutes, offline, on a SIMULATED atmosphere. Its scores say nothing about weather.
extends: small
root: baguan-demo
variables: [t2m, msl, sst, tp6h, z_500, t_850]
statics: [lsm, z_surface]
coarse: {source: simulated, like: era5, resolution: 15, keep_raw: true}
fine: {source: simulated, like: ifs, resolution: 6, keep_raw: true}
periods:
  synthetic: 2023-01/2023-03
  train: 2024-01/2024-02
  validation: 2024-03-01/2024-03-10
  test: 2024-03-11/2024-03-25

superres:
  network: {width: 24, heads: 2}
  tile: 6
  steps: 200
  batch: 8
  learning_rate: 8.0e-3
  validations: 4
  validation_samples: 32

forecaster:
  network: {patch: 4, width: 64, token_width: 64, depth: 2, window: [4, 8]}
  pretrain: {steps: 400, batch: 8, learning_rate: 5.0e-3, validations: 5, validation_samples: 32}
  finetune: {steps: 400, batch: 8, learning_rate: 3.0e-3, validations: 5, validation_samples: 32}
  rollout: {steps: 150, batch: 8, buffer: 2, validations: 3, validation_samples: 16}

baguan:
  decoder: {width: 64}
  regional: {steps: 300, batch: 8, validations: 3, validation_samples: 16}

for_baguan:
  forecaster: {network: {patch: 2}, pretrain: {steps: 150}, finetune: {steps: 300}, rollout: {steps: 40}}

runtime:
  checkpoint_seconds: 2
