# A first run on real weather: ERA5 around the Alps from the CDS, which needs a free key. It ends with a map.
# Both sources are ERA5, the coarse one as cell means.
extends: small
root: baguan-quickstart
variables: [t2m, msl]
statics: [lsm, z_surface]
coarse: {source: cds, area: 52/0/42/15, resolution: 1.25}
fine: {source: cds, area: 52/0/42/15, resolution: 0.5}
periods: {synthetic: 2022, train: 2023, validation: 2024-01/2024-02, test: 2024-03/2024-04}

superres: {steps: 600}
forecaster: {pretrain: {steps: 500}, finetune: {steps: 800}, rollout: {steps: 400}}
