import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baguan.storage.errors import BaguanError
from baguan.storage.periods import Period, day_of_year, describe_times, split_by_calendar, to_datetime64

days = st.dates(pd.Timestamp("1960-01-01").date(), pd.Timestamp("1975-01-01").date())
ranges = st.lists(st.tuples(days, days).map(lambda pair: "/".join(map(str, sorted(pair)))), max_size=3)


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2024", "2024-01-01T00", "2024-12-31T18"),
        ("2011-01/2011-09", "2011-01-01T00", "2011-09-30T18"),
        ("2024-2", "2024-02-01T00", "2024-02-29T18"),
        ("2025-12-01 / 2025-12-15", "2025-12-01T00", "2025-12-15T18"),
        ("2024-03-01T05/2024-03-02 06:00:00", "2024-03-01T06", "2024-03-02T06"),
    ],
)
def test_ranges_are_inclusive(text, first, last):
    times = to_datetime64(Period.parse([text]).times(6))
    assert (str(times[0]), str(times[-1])) == (first, last)


@pytest.mark.parametrize("text", ["01/02/2024", "2024/03", "2023-02-30", "2022/2020", "soon", "", "2020-2022"])
def test_what_is_no_period_is_refused(text):
    with pytest.raises(BaguanError, match=f"'{text}'"):
        Period.parse([text])


@given(ranges, ranges)
def test_union_and_intersection_are_those_of_the_times(one, other):
    a, b = Period.parse(one), Period.parse(other)
    assert np.array_equal((a | b).times(6), np.union1d(a.times(6), b.times(6)))
    assert np.array_equal((a & b).times(6), np.intersect1d(a.times(6), b.times(6)))


@given(ranges)
def test_calendar_agrees_with_pandas(texts):
    times = Period.parse(texts).times(6)
    assert np.array_equal(day_of_year(times), pd.DatetimeIndex(to_datetime64(times)).day_of_year - 1)
    months = split_by_calendar(times, "M")
    assert sum(map(len, months.values())) == len(times)
    assert all(str(to_datetime64(part[end])).startswith(label) for label, part in months.items() for end in (0, -1))


def test_times_are_described_as_runs():
    assert describe_times([0, 6, 12, 48], 6) == "1970-01-01T00/1970-01-01T12, 1970-01-03T00"
