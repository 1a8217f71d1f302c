"""Lambert, polar stereographic and rotated grids. The truth is a flow on the sphere, whose grid is from pyproj."""

from pathlib import Path

import eccodes
import numpy as np
import pandas as pd
import pyproj
import pytest
import tiny
import xarray as xr
from ingesting import ingest, stored
from scipy.interpolate import griddata

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.tasks.verify.scorecard import read_scores

REAL = Path(__file__).parents[4] / "shared/data/projected"
needs_real_data = pytest.mark.skipif(not REAL.exists(), reason="needs the sample data")
TIME, AREA, EARTH = "2024-01-01T00", "60/-4/52/20", {"earth_radius": 6371229}
LAMBERT = {
    "grid_mapping_name": "lambert_conformal_conic",
    "standard_parallel": 50,
    "latitude_of_projection_origin": 50,
}
POLAR = {"grid_mapping_name": "polar_stereographic", "standard_parallel": 60, "latitude_of_projection_origin": 90}
ROTATED = {"grid_mapping_name": "rotated_latitude_longitude", "grid_north_pole_latitude": 40}
# Each with its first x and y, and its step.
GRIDS = {
    "lambert": (LAMBERT | {"longitude_of_central_meridian": -10} | EARTH, -2e5, -2e5, 25e3),
    "polar_stereographic": (POLAR | {"straight_vertical_longitude_from_pole": -10} | EARTH, -2e5, -46e5, 25e3),
    "rotated_ll": (ROTATED | {"grid_north_pole_longitude": 170}, -2, -2, 0.225),
}
ROWS, COLS = 90, 110


def weather(lat, lon):
    return {
        "t2m": 280 + 5 * np.sin(lat / 5) * np.cos(lon / 8),
        "u10": 8 + 4 * np.sin(lon / 9),
        "v10": 6 * np.cos(lat / 4),
    }


def projected(kind):
    """The data set, with its winds along the grid."""
    mapping, x, y, step = GRIDS[kind]
    x, y, crs = x + step * np.arange(COLS), y + step * np.arange(ROWS), pyproj.CRS.from_cf(mapping)
    to_degrees = pyproj.Transformer.from_crs(crs, crs.source_crs, always_xy=True).transform
    lon, lat = to_degrees(*np.meshgrid(x, y))
    fields, attributes = weather(lat, lon), {"t2m": {"units": "K"}}
    wind = {}
    for name, axis, ahead in (("u10", "x", (x + step / 1e3, y)), ("v10", "y", (x, y + step / 1e3))):
        bearing = np.deg2rad(pyproj.Geod(a=1e7, f=0).inv(lon, lat, *to_degrees(*np.meshgrid(*ahead)))[0])
        wind[name] = fields["u10"] * np.sin(bearing) + fields["v10"] * np.cos(bearing)
        attributes[name] = {"units": "m/s", "standard_name": f"{axis}_wind"}
    variables = {
        name: (("time", "y", "x"), field[None], attributes[name] | {"grid_mapping": "crs"})
        for name, field in (fields | wind).items()
    }
    units = {"units": "degrees" if kind == "rotated_ll" else "m"}
    coordinates = {"time": pd.to_datetime([TIME]), "x": ("x", x, units), "y": ("y", y, units)}
    coordinates |= {"lat": (("y", "x"), lat), "lon": (("y", "x"), lon)}
    return xr.Dataset(variables | {"crs": ((), 0, mapping)}, coordinates)


def write_grib(dataset, kind, path):
    first, step = (float(dataset.lat[0, 0]), float(dataset.lon[0, 0]) % 360), GRIDS[kind][3]
    keys = {
        "DxInMetres": step,
        "DyInMetres": step,
        "LaDInDegrees": 50,
        "LoVInDegrees": 350,
        "Latin1InDegrees": 50,
        "Latin2InDegrees": 50,
    }
    if kind == "polar_stereographic":
        keys = {"DxInMetres": step, "DyInMetres": step, "LaDInDegrees": 60, "orientationOfTheGridInDegrees": 350}
    if kind == "rotated_ll":
        first = float(dataset.y[0]), float(dataset.x[0]) % 360
        keys = {"latitudeOfSouthernPoleInDegrees": -40, "longitudeOfSouthernPoleInDegrees": 350}
        keys |= {
            "latitudeOfLastGridPointInDegrees": float(dataset.y[-1]),
            "longitudeOfLastGridPointInDegrees": float(dataset.x[-1]),
        }
    keys = {
        "gridType": kind,
        "shapeOfTheEarth": 6,
        "Ni": COLS,
        "Nj": ROWS,
        **keys,
        "resolutionAndComponentFlags": 56,
    }
    keys |= {
        "iScansNegatively": 0,
        "jScansPositively": int(dataset.y[1] > dataset.y[0]),
        "dataDate": 20240101,
        "dataTime": 0,
    }
    keys |= {"latitudeOfFirstGridPointInDegrees": first[0], "longitudeOfFirstGridPointInDegrees": first[1]}
    with path.open("wb") as file:
        for name, code in (("t2m", 167), ("u10", 165), ("v10", 166)):
            message = eccodes.codes_grib_new_from_samples(
                f"{kind if kind == 'rotated_ll' else 'regular_ll'}_sfc_grib2"
            )
            for key, value in (keys | {"paramId": code, "bitsPerValue": 16}).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, dataset[name].values.ravel())
            eccodes.codes_write(message, file)


def read(folder, names, time=TIME, paths="data*", **source):
    return ingest(
        folder, {"source": "files", "paths": str(paths), "area": AREA, "resolution": 0.25} | source, names, time
    )


SAVED = {
    "grib": lambda dataset, kind, folder: write_grib(dataset, kind, folder / "data.grib"),
    "grib, north first": lambda dataset, kind, folder: write_grib(
        dataset.sortby(-dataset.y), kind, folder / "data.grib"
    ),
    "mapping alone": lambda dataset, _, folder: dataset.drop_vars(["lat", "lon"]).to_netcdf(folder / "data.nc"),
    "points alone": lambda dataset, _, folder: dataset.drop_vars(["crs", "x", "y"]).to_netcdf(folder / "data.nc"),
    "mirrored and transposed": lambda dataset, _, folder: (
        dataset.sortby(-dataset.x).transpose("x", "y", ...).to_netcdf(folder / "data.nc")
    ),
    "a file each": lambda dataset, _, folder: [
        dataset[[name, "crs"]].to_netcdf(folder / f"data-{name}.nc") for name in ("t2m", "u10", "v10")
    ],
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", GRIDS)
def test_a_known_flow_comes_back_pointing_the_right_way(tmp_path, kind, saved):
    SAVED[saved](projected(kind), kind, tmp_path)
    ingested = read(tmp_path, ["t2m", "u10", "v10"])
    found, grid = {name: fields[0] for name, fields in stored(ingested).items()}, ingested.archive.grid
    assert grid == Grid(60, -4, 0.25, 0.25, 33, 97)
    truth = weather(*np.meshgrid(grid.latitudes, grid.longitudes, indexing="ij"))
    np.testing.assert_allclose(found["t2m"], truth["t2m"], atol=0.01)
    ratio = (found["u10"] + 1j * found["v10"]) / (truth["u10"] + 1j * truth["v10"])
    assert abs(np.angle(ratio, deg=True)).max() < 0.1 and abs(abs(ratio) - 1).max() < 0.005


def test_a_coarser_archive_is_the_cell_mean(tmp_path):
    dataset = projected("lambert")
    dataset.t2m.values += 3 * (-1) ** (np.arange(ROWS)[:, None] + np.arange(COLS))
    dataset.to_netcdf(tmp_path / "data.nc")
    grid = (ingested := read(tmp_path, ["t2m"], resolution=2, area="58/0/54/16")).archive.grid
    np.testing.assert_allclose(
        stored(ingested)["t2m"][0], weather(grid.latitudes[:, None], grid.longitudes)["t2m"], atol=0.15
    )


def test_an_area_beyond_the_grid_is_refused_with_one_that_fits(tmp_path):
    projected("lambert").to_netcdf(tmp_path / "data.nc")
    with pytest.raises(
        BaguanError, match="does not cover 70/-20/45/20; the largest `area` that fits is"
    ) as refused:
        read(tmp_path, ["t2m"], area="70/-20/45/20")
    north, west, south, east = map(float, str(refused.value).split()[-1].rstrip(".").split("/"))
    assert read(tmp_path, ["t2m"], area=[north, west, south, east]).archive.grid.rows > 50
    for wider in ([north + 1, west, south, east], [north, west, south - 1, east], [north, west - 1, south, east]):
        with pytest.raises(BaguanError, match="does not cover"):
            read(tmp_path, ["t2m"], area=wider)
    with pytest.raises(BaguanError, match=r"finer than the source's own 0\.22°"):
        read(tmp_path, ["t2m"], resolution=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dataset: dataset.drop_vars("v10"), "cannot be turned to true north without v10"),
        (
            lambda dataset: dataset.assign(u10=dataset.u10.assign_attrs(standard_name="")),
            "does not say whether 'u10'",
        ),
        (
            lambda dataset: dataset.assign_coords(lat=dataset.lat + (dataset.x > 1e6)),
            "stretched, folded or has holes",
        ),
    ],
)
def test_what_cannot_be_placed_or_turned_is_refused(tmp_path, change, message):
    change(projected("lambert")).to_netcdf(tmp_path / "data.nc")
    with pytest.raises(BaguanError, match=message):
        read(tmp_path, ["u10"])


def test_a_model_trains_from_a_regular_source_to_a_lambert_one(tmp_path):
    project, crs = tiny.Project.create(tmp_path), pyproj.CRS.from_cf(mapping := GRIDS["lambert"][0])
    x, y = np.arange(-3e6, 9.1e6, 3e5), np.arange(-5e6, 5.1e6, 3e5)
    lon, lat = pyproj.Transformer.from_crs(crs, crs.source_crs, always_xy=True).transform(*np.meshgrid(x, y))
    points = {"latitude": xr.DataArray(lat, dims=("y", "x")), "longitude": xr.DataArray(lon % 360, dims=("y", "x"))}
    for name in ("train", "validation", "test"):
        globe = tiny.simulated_dataset(Grid.whole_globe(2), tiny.PERIODS[name], ["t2m"])
        lambert = globe.interp(points, kwargs={"fill_value": None}).drop_vars(list(points))
        lambert = lambert.assign_coords(x=("x", x / 1e3, {"units": "km"}), y=("y", y / 1e3, {"units": "km"}))
        lambert.assign(t2m=lambert.t2m.assign_attrs(grid_mapping="crs"), crs=((), 0, mapping)).to_netcdf(
            tmp_path / f"fine/{name}.nc"
        )
    changes = ("variables=[t2m]", "statics=[]", "fine={area: 60/-20/20/20, resolution: 4}")
    assert project.run(*changes)[-1] == "report"
    assert {"superres", "forecaster"} <= set(read_scores(project.pipeline(*changes).scorecard).model)


def scattered(ingested, latitudes, longitudes, values):
    """Linear on the triangles between the file's points."""
    grid = ingested.archive.grid
    points = np.ravel(latitudes), (np.ravel(longitudes) - grid.west + 90) % 360 + grid.west - 90
    return griddata(points, np.ravel(values), (grid.latitudes[:, None], grid.longitudes))


def assert_close(found, expected):
    assert np.sqrt(np.mean((found - expected) ** 2)) < 0.05 * expected.std()


@needs_real_data
def test_the_real_lambert_grib_agrees_with_eccodes_coordinates_and_the_cones_own_angle(tmp_path):
    names = ["t2m", "u_500", "v_500"]
    ingested = read(
        tmp_path,
        names,
        "2004-12-09T12",
        REAL / "eta.grb",
        area="48/-120/28/-75",
        resolution=0.75,
        max_lead_hours=24,
    )
    eccodes.codes_grib_multi_support_on()
    try:
        with (REAL / "eta.grb").open("rb") as file:
            messages = list(iter(lambda: eccodes.codes_grib_new_from_file(file), None))
    finally:
        eccodes.codes_grib_multi_support_off()
    by_name = {tuple(eccodes.codes_get(one, key) for key in ("shortName", "level")): one for one in messages}
    lat, lon = (eccodes.codes_get_array(messages[0], key) for key in ("latitudes", "longitudes"))
    t, u, v = (eccodes.codes_get_values(by_name[key]) for key in (("2t", 2), ("u", 500), ("v", 500)))
    wind = (u + 1j * v) * np.exp(-1j * np.sin(np.deg2rad(25)) * np.deg2rad(lon - 265))
    for name, values in zip(names, (t, wind.real, wind.imag), strict=True):
        assert_close(stored(ingested)[name][0], scattered(ingested, lat, lon, values))


@needs_real_data
def test_the_real_arome_file_agrees_with_its_own_coordinates(tmp_path):
    dataset = xr.load_dataset(path := next(REAL.glob("AROME*"))).isel(time=0)
    ingested = read(tmp_path, ["u10", "v10"], "2016-01-14T00", path, area=None, resolution=0.025)
    turn = np.exp(-1j * np.sin(np.deg2rad(63)) * np.deg2rad(dataset.longitude - 15))
    wind = ((dataset.x_wind_10m + 1j * dataset.y_wind_10m) * turn).values
    for name, values in (("u10", wind.real), ("v10", wind.imag)):
        assert_close(stored(ingested)[name][0], scattered(ingested, dataset.latitude, dataset.longitude, values))


@needs_real_data
def test_the_real_rotated_files_agree_with_cfgrib_and_pyproj(tmp_path):
    dataset = xr.load_dataset(path := REAL / "rotated_pole.nc")
    ingested = read(tmp_path, ["msl"], str(dataset.time.values)[:13], path, area="66/-30/40/30", resolution=2)
    crs = pyproj.CRS("+proj=ob_tran +o_proj=longlat +o_lat_p=37.5 +lon_0=357.5 +R=6371229")
    lon, lat = pyproj.Transformer.from_crs(crs, "+proj=longlat +R=6371229", always_xy=True).transform(
        *np.meshgrid(dataset.grid_longitude, dataset.grid_latitude)
    )
    assert_close(stored(ingested)["msl"][0], scattered(ingested, lat, lon, dataset.air_pressure_at_sea_level))
    winds = xr.load_dataset(path := REAL / "rotated_wind_20x20.grib", engine="cfgrib", indexpath="")
    for index in ((4, 3), (4, 17), (4, 9)):  # On its equator, a cell of 20° is no larger than its own.
        north, west = (float(winds[axis][index]) for axis in ("latitude", "longitude"))
        area = [north, west, north - 20, west + 20]
        found = stored(
            read(tmp_path, ["u10", "v10"], "2024-05-14T12", path, area=area, resolution=20, name=str(index))
        )
        speed = np.hypot(found["u10"][0, 0, 0], found["v10"][0, 0, 0])
        assert speed == pytest.approx(float(np.hypot(winds.u10[index], winds.v10[index])), rel=0.01)
