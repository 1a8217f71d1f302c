# A 0.1° model at a fraction of the paper's cost, from data that needs no account: ARCO-ERA5, and IFS analyses from
# NCAR. It has the choices that paid in `small`. Their skill at this size is unproven: see docs/scale.md.
# NCAR has no 1-hour accumulations and no lake cover, so ssrd, fdir, tp1h and cl are left out.
extends: paper
root: baguan-open
variables: [z, u, v, t, q, t2m, d2m, u10, v10, u100, v100, msl, sp, tcc, lcc, sst, tcw, tcwv, tp6h]
statics: [lsm, z_surface, anor, isor, slt]
coarse: {source: zarr, url: "gs://gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3"}
fine: {source: ncar, resolution: 0.1}

superres:
  network: {width: 192, depths: [6, 6], heads: 6, learned_channels: 4, hour_of_day: true}
  trunk_steps: 100000
  steps: 3000
  optimiser: muon
  learning_rate: 1.0e-3
  final_learning_rate: 1.0e-6
  warmup: 0.03
  weight_decay: 0.05
  validations: 5
  validation_samples: 128
  keep: best

synthesis: {precision: grib}

forecaster:
  history: 2
  network:
    width: 1024
    overlap: 0.12
    drop_path: 0.1
    calendar: harmonics
    increments: own
    last_row: pad
    stem: true
    prenorm: true
    conditioned: true
    mlp_ratio: 2
    synthetic_offset: true
  pretrain: &muon
    steps: 10000
    optimiser: muon
    learning_rate: 7.0e-4
    final_learning_rate: 1.0e-6
    warmup: 0.05
    betas: [0.9, 0.95]
    weight_decay: 0.1
    validations: 10
  finetune: {<<: *muon, steps: 50000, learning_rate: 5.0e-4, validations: 25}
  rollout: {<<: *muon, steps: 5000, learning_rate: 3.0e-5, schedule: cosine, buffer: 8}

ensemble: {<<: *muon, learning_rate: 7.0e-5}

runtime: {prefetch_gb: 20}
