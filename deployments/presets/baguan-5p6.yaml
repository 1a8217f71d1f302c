# Baguan as published at 5.625° (its Table 4).
extends: baguan-1p4
root: baguan-5p6
coarse: {source: cds, resolution: 5.625}

forecaster:
  network: {patch: 2, width: 512, depth: 8, token_width: 512}
  pretrain: {steps: 100000, batch: 64, learning_rate: 2.0e-4}
  finetune: {steps: 40000, batch: 64, warmup: 0.25}
  rollout: {steps: 1000, batch: 64}

baguan: {decoder: {width: 256}}
runtime: {micro_batch: 16}
