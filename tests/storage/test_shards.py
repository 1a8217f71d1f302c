import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from baguan.storage import shards
from baguan.storage.archive import Archive, Origin
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import parse_time
from baguan.storage.variables import parse_channels

(Z_500,) = parse_channels(["z_500"])


@settings(max_examples=12)
@given(
    st.sampled_from([1, 7, 257, 520]),
    st.sampled_from([3, 300]),
    st.sets(st.integers(0, 40), min_size=1, max_size=4),
)
def test_zarr_reads_what_we_write_and_we_read_what_zarr_writes(tmp_path_factory, rows, cols, steps):
    archive = Archive(Folder(str(tmp_path_factory.mktemp("archive"))), Grid(60, 0, 0.1, 0.1, rows, cols), 6, {})
    times = parse_time("2020") + 6 * np.array(sorted(steps))
    fields = np.random.default_rng(0).normal(size=(len(times), rows, cols)).astype("f4")
    archive.declare([Z_500], times[-1] + 6)
    archive.write(Z_500, times, fields, [Origin("", "")] * len(times))
    array, indices = zarr.open_array(f"{archive.data.url}/z"), archive.layout.index(times)
    assert np.isnan(array[-1]).all()
    for index, field in zip(indices.tolist(), fields, strict=True):
        np.testing.assert_array_equal(array[index, 0], field)
        array[index, 0] = field
    np.testing.assert_array_equal(archive.read(Z_500, times[::-1]), fields[::-1])
    down, across = np.arange(rows)[-9:], np.arange(-2, 2) % cols
    np.testing.assert_array_equal(
        archive.read_window(Z_500, times[0], down, across), fields[0][np.ix_(down, across)]
    )


def test_a_window_reads_only_its_tiles(tmp_path, monkeypatch):
    archive, time = Archive(Folder(str(tmp_path)), Grid.whole_globe(0.25), 6, {}), parse_time("2020")
    archive.declare([Z_500], time)
    archive.write(Z_500, [time], np.random.default_rng(0).normal(size=(1, 721, 1440)), [Origin("", "")])
    sizes, original = [], shards._unsealed
    monkeypatch.setattr(shards, "_unsealed", lambda sealed: sizes.append(len(sealed)) or original(sealed))
    archive.read_window(Z_500, time, np.arange(100), np.arange(100))
    assert sum(sizes) == pytest.approx(sum(archive.data.sizes().values()) / 18, rel=0.3)
