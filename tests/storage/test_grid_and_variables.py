import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baguan.storage.errors import BaguanError
from baguan.storage.grid import Grid
from baguan.storage.variables import CATALOGUE, Channel, parse_channels


@given(st.sampled_from([0.1, 0.25, 0.28125, 2.5]), st.integers(-3000, 3000))
def test_a_global_grid_starts_at_zero_wherever_the_file_did(step, columns):
    globe = Grid.whole_globe(step)
    assert Grid.canonical(90, columns * step, step, step, globe.rows, globe.cols) == globe
    assert globe.periodic and globe.longitudes[0] == 0 and globe.latitudes[-1] == -90


@given(st.integers(-180, 179))
def test_positions_are_found_across_any_meridian(west):
    coarse, fine = Grid.canonical(10, west, 5, 5, 5, 9), Grid.canonical(8, west + 12, 2, 2, 3, 4)
    rows, cols = coarse.positions_of(fine)
    np.testing.assert_allclose(rows, [0.4, 0.8, 1.2])
    np.testing.assert_allclose(cols, [2.4, 2.8, 3.2, 3.6])
    assert coarse.covers(fine, 0) and not fine.covers(coarse, 1)


def test_the_catalogue_is_the_papers_and_six_hour_radiation():
    changing = {name for name, variable in CATALOGUE.items() if not variable.static}
    channels = parse_channels(changing - {"ssrd6h", "fdir6h"})
    assert len(channels) == 82
    assert [channel.name for channel in channels if channel.variable.output_only] == ["tp1h", "tp6h"]
    assert sum(variable.static for variable in CATALOGUE.values()) == 6
    assert all(Channel.from_json(channel.to_json()) == channel for channel in channels)


def test_names_are_free_of_order_and_case():
    channels = parse_channels(["TP6H", "u100", "Z", "u_100"], levels=[850, 500])
    assert [channel.name for channel in channels] == ["z_500", "z_850", "u_100", "u100", "tp6h"]


@pytest.mark.parametrize(("name", "hint"), [("2t", "'t2m'"), ("z500", "'z_500'"), ("lsm", "`statics`")])
def test_a_wrong_name_gets_a_hint(name, hint):
    with pytest.raises(BaguanError, match=hint):
        parse_channels([name])
