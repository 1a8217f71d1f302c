# The paper's models on data that needs no account: ARCO-ERA5, and IFS analyses from NCAR.
# NCAR has no 1-hour accumulations, so ssrd, fdir and tp1h are left out.
extends: paper
root: baguan-open
variables: [z, u, v, t, q, t2m, d2m, u10, v10, u100, v100, msl, sp, tcc, lcc, sst, tcw, tcwv, tp6h]
coarse: {source: zarr, url: "gs://gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3"}
fine: {source: ncar, resolution: 0.1}
synthesis: {precision: grib}
forecaster: {history: 2, network: {synthetic_offset: true}}
