"""Files as the CDS, MARS and ECMWF's open data deliver them, against ecCodes and xarray read directly.

Skipped where the sample data is not beside the checkout.
"""

import zipfile
from pathlib import Path

import eccodes
import numpy as np
import pytest
import xarray as xr
from ingesting import ingest
from scipy.spatial import KDTree

from baguan.storage.errors import BaguanError

DATA = Path(__file__).resolve().parents[4] / "shared/data"
pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the real sample data is absent")
SHORT_NAMES = {"t2m": "2t", "u10": "10u", "tp1h": "tp", "tp6h": "tp", "z_surface": "z"}


def archive_of(tmp_path, pattern, variables, period, statics=(), beside=None):
    """As a user opens it, with hourly times so that every field of the files counts."""
    paths = [str(path) for name in filter(None, (pattern, beside)) for path in DATA.glob(f"**/{name}")]
    source = {"source": "files", "paths": paths}
    ingested = ingest(tmp_path, source, variables, period, statics=list(statics), step_hours=1)
    times = next(iter(ingested.wanted.values())).astype("M8[h]")
    return xr.open_zarr(ingested.archive.data.url, chunks=None).sel(time=times)


def messages(pattern, **wanted):
    """The valid time, latitudes, longitudes and values of each matching message."""
    with next(DATA.glob(f"**/{pattern}")).open("rb") as file:
        while (message := eccodes.codes_grib_new_from_file(file)) is not None:
            if all(eccodes.codes_get(message, key) == value for key, value in wanted.items()):
                date, clock = (eccodes.codes_get(message, key) for key in ("validityDate", "validityTime"))
                time = np.datetime64(f"{date // 10000}-{date // 100 % 100:02}-{date % 100:02}T{clock // 100:02}")
                yield (
                    time,
                    *(eccodes.codes_get_array(message, key) for key in ("latitudes", "longitudes", "values")),
                )
            eccodes.codes_release(message)


def at_points(field, latitudes, longitudes):
    west = float(field.longitude[0])
    points = {"latitude": xr.DataArray(latitudes), "longitude": xr.DataArray((longitudes - west) % 360 + west)}
    return field.load().sel(points, method="nearest", tolerance=1e-3).values


@pytest.mark.parametrize(
    ("pattern", "variables", "period", "keys"),
    [
        ("202206_3hourly_tcwv.grib", ["tcwv"], ["2022-06-17T09", "2022-06-17T12"], {}),
        ("2t_reanalysis_mixed_*", ["t2m"], "2024-01-01T00", {"marsStream": "oper"}),
        ("era5_2t_sp_tp_6h_*", ["t2m", "sp", "tp1h"], ["2023-03-01T00", "2023-03-31T18"], {}),
        ("soil-surface-*", ["t2m"], "2022-01-01T00", {}),
        ("total_precipitation_2020_*", ["tp1h"], "2020-02-29", {}),
        ("pl_regular_ll.grib", ["t_850", "z_500", "u_300", "v_1000"], ["2024-06-03T06", "2024-06-04T18"], {}),
        ("2t.grib2", ["t2m"], "2026-04-04T00", {}),
        ("q_150.grib2", ["q_150"], "2026-04-04T00", {}),
    ],
)
def test_grib_on_a_regular_grid_is_stored_exactly(tmp_path, pattern, variables, period, keys):
    archive = archive_of(tmp_path, pattern, variables, period)
    for channel in variables:
        name, _, level = channel.partition("_")
        found = messages(
            pattern, shortName=SHORT_NAMES.get(name, name), **keys, **({"level": int(level)} if level else {})
        )
        fields = {time: rest for time, *rest in found}
        data = archive[name].sel(level=int(level)) if level else archive[name]
        for field in data:
            latitudes, longitudes, values = fields[field.time.values.astype("M8[h]")[()]]
            assert field.size == values.size
            np.testing.assert_array_equal(at_points(field, latitudes, longitudes), values.astype("f4"))


@pytest.mark.parametrize(
    ("pattern", "beside", "time", "name"),
    [("lsm.grib2", "2t.grib2", "2026-04-04T00", "lsm"), ("soil-surface-*", None, "2022-01-01T00", "slt")],
)
def test_grib_statics_are_stored_exactly(tmp_path, pattern, beside, time, name):
    ((_, latitudes, longitudes, values),) = messages(pattern, shortName=name)
    field = archive_of(tmp_path, pattern, ["t2m"], time, [name], beside)[name]
    np.testing.assert_array_equal(at_points(field, latitudes, longitudes), values.astype("f4"))


@pytest.mark.parametrize(
    ("pattern", "variable", "time", "static"),
    [
        ("O32_global.grib1", "t2m", "2024-03-23T12", None),
        ("reduced_gg.grib", "u10", "2017-10-18T12", None),
        ("O32_global.grib1", "t2m", "2024-03-23T12", "cl"),
    ],
)
def test_a_gaussian_grid_keeps_its_mean_and_its_places(tmp_path, pattern, variable, time, static):
    beside = static and "octahedral_cl.grib"
    field = archive_of(tmp_path, pattern, [variable], time, filter(None, [static]), beside)[static or variable]
    field = field.squeeze().load()
    ((_, latitudes, longitudes, values),) = messages(beside or pattern)

    def on_sphere(latitudes, longitudes):
        north, east = np.deg2rad(latitudes), np.deg2rad(longitudes)
        return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], axis=-1)

    targets = on_sphere(*np.meshgrid(field.latitude, field.longitude, indexing="ij"))
    near = values[KDTree(on_sphere(latitudes, longitudes)).query(targets, k=64 if static else 4)[1]].mean(axis=-1)
    assert np.corrcoef(near.ravel(), field.values.ravel())[0, 1] > (0.85 if static else 0.98)
    rows, row, counts = np.unique(latitudes, return_inverse=True, return_counts=True)
    mean = np.average(values, weights=(np.cos(np.deg2rad(rows)) / counts)[row])
    assert abs(field.weighted(np.cos(np.deg2rad(field.latitude))).mean() - mean) < 0.005 * values.std()


def directly(pattern, tmp_path):
    path = next(DATA.glob(f"**/{pattern}"))
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            path = archive.extract("data_0.nc", tmp_path)
    dataset = xr.load_dataset(path)
    names = {"valid_time": "time", "pressure_level": "level"}
    return dataset.rename({old: new for old, new in names.items() if old in dataset.dims})


SIX_HOURLY = [f"2025-06-0{day}T{hour:02}" for day in range(1, 8) for hour in (0, 6, 12, 18)]


@pytest.mark.parametrize(
    ("pattern", "variables", "period"),
    [
        ("20160101_era5_*", ["u100", "v100", "u10", "v10", "d2m", "t2m", "sp", "tp1h"], "2016-01-01"),
        ("ERA5_regional_*", ["u10", "v10", "d2m", "t2m", "msl", "sst", "tp1h"], "2020-02-01T00/2020-02-01T01"),
        ("*stepType-accum.nc", ["tp1h"], "2023-09-01/2023-09-07"),
        ("*stepType-instant.nc", ["d2m", "u10", "v10", "sp"], "2023-09-01/2023-09-07"),
        ("era5land_*.zip", ["t2m", "d2m", "u10", "v10"], "2025-09-11T00/2025-09-11T18"),
        ("norway/single_levels.nc", ["u10", "v10", "t2m", "msl"], SIX_HOURLY),
        ("norway/pressure_levels.nc", [f"{name}_850" for name in "zqtuv"], SIX_HOURLY),
    ],
)
def test_netcdf_is_stored_exactly(tmp_path, pattern, variables, period):
    archive, direct = archive_of(tmp_path, pattern, variables, period), directly(pattern, tmp_path)
    for axis in ("time", "latitude", "longitude"):
        np.testing.assert_allclose(archive[axis].values.astype(float), direct[axis].values.astype(float), atol=1e-4)
    for name, data in archive.data_vars.items():
        expected = direct.tp.clip(min=0) if name == "tp1h" else direct[name]
        expected = expected.sel(level=data.level) if "level" in data.dims else expected
        np.testing.assert_array_equal(data, expected.astype("f4"))


@pytest.mark.parametrize("pattern", ["static_z_lsm_slt_*", "norway/single_levels.nc"])
def test_netcdf_statics_are_stored_exactly(tmp_path, pattern):
    names = ["z_surface", "lsm", "slt"]
    archive = archive_of(tmp_path, pattern, ["t_850"], "2025-06-01T00", names, "norway/pressure_levels.nc")
    direct = directly(pattern, tmp_path).isel(time=0).sel(latitude=archive.latitude, longitude=archive.longitude)
    for name in names:
        np.testing.assert_array_equal(archive[name], direct[SHORT_NAMES.get(name, name)])


def test_six_hours_of_rain_from_hourly_values_and_from_running_totals(tmp_path):
    hourly = directly("*stepType-accum.nc", tmp_path).tp
    archive = archive_of(tmp_path, "*stepType-accum.nc", ["tp6h"], "2023-09-01T05/2023-09-07")
    np.testing.assert_allclose(archive.tp6h, hourly.rolling(time=6).sum()[5:], atol=1e-7)

    totals = directly("era5land_*.zip", tmp_path).tp
    archive = archive_of(tmp_path, "era5land_*.zip", ["tp1h", "tp6h"], "2025-09-11T07/2025-09-11T18")
    for hours in (1, 6):
        np.testing.assert_allclose(archive[f"tp{hours}h"], (totals - totals.shift(time=hours))[7:], atol=1e-7)


@pytest.mark.parametrize(
    ("pattern", "variable", "time", "cause"),
    [
        ("era5-levels-members.grib", "z_500", "2017-01-01T00", "ensemble members"),
        ("era5-land-monthly-*", "t2m", "2025-02-01T00", "monthly"),
        ("spherical_harmonics.grib", "z_500", "2017-10-18T12", "spherical harmonics"),
        ("tp_sfc.grib", "tp6h", "2016-09-30T00", "has the 120 h"),
        ("tp_step0-24.grib2", "tp6h", "2026-07-17T12", "has the 24 h"),
        ("era5_2t_sp_tp_6h_*", "tp6h", "2023-03-02T00", "has the 1 h"),
    ],
)
def test_what_is_no_analysis_is_refused_by_name(tmp_path, pattern, variable, time, cause):
    with pytest.raises(BaguanError, match=f"{pattern.rstrip('*')}.*{cause}"):
        archive_of(tmp_path, pattern, [variable], time)
