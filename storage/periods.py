"""Times and periods. A time is a whole number of hours since 1970-01-01 UTC."""

import datetime as dt
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from baguan.storage.errors import BaguanError

Times = np.ndarray | Sequence[int]

_DATE = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?)(?:[T ](\d\d?)(?::00){0,2}(?:Z|\+00:00)?)?)?)?", re.I)


def to_hours(moments: np.ndarray | np.datetime64 | dt.datetime | str) -> np.ndarray:
    return np.asarray(moments, dtype="datetime64").astype("datetime64[h]").astype(np.int64)


def to_datetime64(times: Times | int) -> np.ndarray:
    return np.asarray(times, dtype=np.int64).astype("datetime64[h]")


def to_datetime(time: int) -> dt.datetime:
    return dt.datetime(1970, 1, 1) + dt.timedelta(hours=int(time))


def now() -> int:
    return int(to_hours(dt.datetime.now(dt.UTC).replace(tzinfo=None)))


def format_time(time: int) -> str:
    return str(to_datetime64(time))


def day_of_year(times: Times) -> np.ndarray:
    """Zero on 1 January."""
    moments = to_datetime64(times)
    return (moments.astype("datetime64[D]") - moments.astype("datetime64[Y]")).astype(np.int64)


def _span(text: str) -> tuple[int, int]:
    """The first hour of a year, month, day or hour, and the first one after it."""
    match = _DATE.fullmatch(text.strip())
    try:
        year, *rest = [part for part in match.groups() if part] if match else [""]
        moment = np.datetime64(year + "".join(f"{sep}{int(n):02}" for sep, n in zip("--T", rest, strict=False)))
        if np.isnat(moment):
            raise ValueError(text)
    except ValueError:
        raise BaguanError(
            f"'{text}' is not a date. Write 2024, 2024-03, 2024-03-01 or 2024-03-01T06 (UTC), "
            "and a range as 2020/2022."
        ) from None
    unit = np.ones((), moment.dtype.str.replace("M8", "m8"))
    return int(to_hours(moment)), int(to_hours(moment + unit))


def parse_time(text: str) -> int:
    return _span(text)[0]


@dataclass(frozen=True)
class Period:
    """Sorted, disjoint, half-open spans of hours."""

    spans: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, ranges: Iterable[str]) -> "Period":
        """From inclusive ranges such as `2011-01/2011-09`."""
        spans = []
        for text in ranges:
            ends = text.split("/")
            if len(ends) > 2 or not all(_DATE.fullmatch(end.strip()) for end in ends):
                ends = [text]
            start, stop = _span(ends[0])[0], _span(ends[-1])[1]
            if stop <= start:
                raise BaguanError(f"The period '{text}' ends before it starts.")
            spans.append((start, stop))
        return cls._merged(spans)

    @classmethod
    def _merged(cls, spans: Iterable[tuple[int, int]]) -> "Period":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
            else:
                merged.append((start, stop))
        return cls(tuple(merged))

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __or__(self, other: "Period") -> "Period":
        return self._merged(self.spans + other.spans)

    def __and__(self, other: "Period") -> "Period":
        shared = ((max(a, c), min(b, d)) for a, b in self.spans for c, d in other.spans)
        return self._merged(span for span in shared if span[0] < span[1])

    def times(self, step_hours: int) -> np.ndarray:
        runs = [np.arange(start + -start % step_hours, stop, step_hours) for start, stop in self.spans]
        return np.concatenate([np.empty(0, np.int64), *runs])

    def __str__(self) -> str:
        return ", ".join(f"{format_time(start)}/{format_time(stop - 1)}" for start, stop in self.spans)


@dataclass(frozen=True)
class Periods:
    synthetic: Period
    train: Period
    superres: Period
    validation: Period
    test: Period


def split_by_calendar(times: np.ndarray, unit: Literal["Y", "M", "D"]) -> dict[str, np.ndarray]:
    """Sorted times grouped by year, month or day, under labels such as `2024-03`."""
    labels, first = np.unique(to_datetime64(times).astype(f"datetime64[{unit}]"), return_index=True)
    return dict(zip(map(str, labels), np.split(times, first[1:]), strict=False))


def describe_times(times: Times, step_hours: int, most: int = 6) -> str:
    """Sorted times as a short list of runs."""
    times = np.asarray(times)
    runs = np.split(times, np.flatnonzero(np.diff(times) != step_hours) + 1)
    texts = ["/".join(dict.fromkeys((format_time(run[0]), format_time(run[-1])))) for run in runs[:most]]
    return ", ".join(texts) + (f" and {len(runs) - most} more runs" if len(runs) > most else "")


# ERA5 begins here. With a fixed origin, earlier dates can be added without moving any stored field.
ORIGIN = parse_time("1940-01-01")
