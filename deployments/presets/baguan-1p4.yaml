# Baguan as published at 1.40625° (its Table 4).
extends: baguan-0p25
root: baguan-1p4
coarse: {source: cds, resolution: 1.40625}

forecaster:
  network: {patch: 4, width: 1024, token_width: 1024}
  pretrain: {steps: 200000, batch: 32, learning_rate: 4.0e-4, warmup: 0.1}
  finetune: {steps: 60000, batch: 32, learning_rate: 1.0e-5, warmup: 0.166667}
  rollout: {batch: 32, learning_rate: 2.0e-7}

baguan: {decoder: {width: 512}}
runtime: {micro_batch: 4, parallel: ddp, recompute: false}
