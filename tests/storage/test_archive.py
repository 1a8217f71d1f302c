import json
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from baguan.storage.archive import STATIC_TIME, Archive, Origin
from baguan.storage.errors import BaguanError, DamagedData, NotReady
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import Period, to_datetime64
from baguan.storage.variables import parse_channels

GRID = Grid(50, -10, 1, 1, 4, 5)
Z_500, Z_850, T2M = parse_channels(["z_500", "z_850", "t2m"])
TIMES = Period.parse(["2020-01/2020-06"]).times(6)


def fields(times, seed=0, grid=GRID):
    return np.random.default_rng(seed).normal(size=(len(times), *grid.shape)).astype(np.float32)


def put(archive, channel, times, values):
    archive.declare([channel], times[-1])
    archive.write(channel, times, values, [Origin("token", "test")] * len(times))


@pytest.fixture
def archive(tmp_path):
    archive = Archive(Folder(str(tmp_path)), GRID, 6, {})
    put(archive, Z_850, TIMES, fields(TIMES))
    return archive


def first_shard(archive):
    return min(path for path in Path(archive.data.url, "z", "c").rglob("*") if path.is_file())


def test_it_grows_in_both_directions_and_plain_xarray_reads_it(archive):
    earlier, later = TIMES - 24 * 3000, TIMES + 24 * 200
    (lsm,) = parse_channels(["lsm"], static=True)
    before = archive.digest(Z_850, TIMES)
    put(archive, Z_500, earlier, fields(earlier, 1))
    put(archive, T2M, later, fields(later, 2))
    put(archive, lsm, [STATIC_TIME], fields([0], 3))

    dataset = xr.open_zarr(archive.data.url, chunks=None)
    assert dataset.z.dims == ("time", "level", "latitude", "longitude") and dataset.z.units == "m2 s-2"
    np.testing.assert_array_equal(dataset.z.sel(level=850, time=to_datetime64(TIMES)), fields(TIMES))
    np.testing.assert_array_equal(dataset.z.sel(level=500, time=to_datetime64(earlier)), fields(earlier, 1))
    np.testing.assert_array_equal(dataset.t2m[-len(later) :], fields(later, 2))
    np.testing.assert_array_equal(dataset.lsm, fields([0], 3)[0])
    assert dataset.t2m.sel(time="2020-01-01T00").isnull().all()
    assert Archive.open(archive.folder).digest(Z_850, TIMES) == before


def test_times_come_in_the_order_asked(archive):
    picks = [700, 3, 3, 250]
    np.testing.assert_array_equal(archive.read(Z_850, TIMES[picks]), fields(TIMES)[picks])


def test_an_absent_time_raises_though_its_shard_exists(archive):
    with pytest.raises(NotReady, match="2020-07-01T00"):
        archive.read(Z_850, [TIMES[-1] + 6])


def test_a_window_is_read_across_tiles_and_the_meridian(tmp_path):
    grid = Grid.whole_globe(0.5)
    archive, values = Archive(Folder(str(tmp_path)), grid, 6, {}), fields([0], grid=grid)
    put(archive, T2M, TIMES[:1], values)
    rows, cols = np.array([0, 0, 1, 200]), np.array([718, 719, 0, 1])
    np.testing.assert_array_equal(archive.read_window(T2M, TIMES[0], rows, cols), values[0][np.ix_(rows, cols)])


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_a_damaged_shard_raises_and_is_then_known_to_be_lacking(archive, damage):
    shard = first_shard(archive)
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.unlink() if damage == "delete" else shard.write_bytes(data if damage == "flip" else data[:100])
    with pytest.raises(DamagedData, match="z_850"):
        archive.read(Z_850, TIMES)
    stored = Archive.open(archive.folder).stored(Z_850, TIMES)
    assert TIMES[0] not in stored and TIMES[-1] in stored


def test_rewriting_part_of_a_deleted_shard_does_not_vouch_for_the_rest(archive):
    first_shard(archive).unlink()
    put(archive, Z_850, TIMES[:1], fields(TIMES[:1]))
    assert list(Archive.open(archive.folder).stored(Z_850, TIMES[:3])) == [TIMES[0]]


def test_a_reader_is_told_when_its_data_is_replaced(archive):
    reader = Archive.open(archive.folder)
    reader.digest(Z_850, TIMES)
    put(archive, Z_850, TIMES[:1], fields(TIMES[:1], 9))
    with pytest.raises(DamagedData, match="Another run changed"):
        reader.read(Z_850, TIMES[:1])
    assert len(Archive.open(archive.folder).stored(Z_850, TIMES)) == len(TIMES)


def test_writers_that_share_a_shard_lose_nothing(archive):
    values = fields(TIMES[:8], 5)

    def write(index):
        put(Archive.open(archive.folder), T2M, TIMES[index : index + 1], values[index : index + 1])

    writers = [threading.Thread(target=write, args=[index]) for index in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    np.testing.assert_array_equal(Archive.open(archive.folder).read(T2M, TIMES[:8]), values)


def test_a_newer_format_is_refused(archive):
    path = Path(archive.folder.url, "archive.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(BaguanError, match="format version 99"):
        Archive.open(archive.folder)
