"""ECMWF's open data: step 0 of each IFS forecast stands in for the analysis."""

import contextlib
import io
import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import requests
from ecmwf.opendata import Client

from baguan.storage.periods import now, parse_time, to_datetime
from baguan.storage.variables import PAPER_LEVELS, Channel
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.ingest.services.downloading import DownloadingSource
from baguan.tasks.ingest.services.offers import SHORT_NAMES
from baguan.tasks.ingest.services.orders import Order, Request, rectangles
from baguan.tasks.ingest.services.transfer import Gone, Transient
from baguan.tasks.ingest.settings import OpenDataSettings
from baguan.tasks.ingest.source import SourceContext, Wanted

_SAME_NAME = ("u", "v", "t", "q", "msl", "sp", "tcc", "lcc", "tcw", "tcwv", "lsm")
# Older files have geopotential only as the height `gh`, so that is used throughout.
_PARAMETERS = {name: name for name in _SAME_NAME} | SHORT_NAMES | {"z": "gh"}
_QUARTER_DEGREE_SINCE, _TENTH_DEGREE_SINCE = parse_time("2024-02-01"), parse_time("2026-10-20T06")
_DELAY_HOURS = 10


class _WithTimeout(requests.adapters.HTTPAdapter):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = self.seconds
        return super().send(request, *arguments, **options)


class OpenDataSource(DownloadingSource):
    title = "ECMWF open data"
    settings: OpenDataSettings

    @property
    def native_step(self) -> float:  # type: ignore[override]
        return 0.25 if (self.settings.resolution or 0) >= 0.25 else 0.1

    def dates(self, channel: Channel) -> tuple[int, int] | None:
        variable = channel.variable
        if variable.name not in _PARAMETERS or (channel.level and channel.level not in PAPER_LEVELS):
            return None
        first = _TENTH_DEGREE_SINCE if self.native_step == 0.1 or variable.name == "lcc" else _QUARTER_DEGREE_SINCE
        return first + variable.accumulation_hours, now() - _DELAY_HOURS

    def bytes_for_a_time(self, channel: Channel) -> float:
        """Fields are global, and compressed to about 0.7 bytes a point."""
        return 0.7 * 180 * 360 / self.native_step**2

    def check_access(self, reporter: Reporter) -> None:
        reporter.info("ECMWF's open data is licensed under CC BY 4.0: credit ECMWF in what you publish.")

    @cached_property
    def _client(self) -> Client:
        # It warns of what the check of each delivery reports better.
        logging.getLogger("ecmwf.opendata").setLevel(logging.ERROR)
        client = Client(
            source=self.settings.mirror,
            resol="0p1" if self.native_step == 0.1 else "0p25",
            source_accept_ranges=True,
            source_accept_multiple_ranges=False,
            maximum_retries=1,
            retry_after=0,
        )
        for scheme in ("http://", "https://"):
            client.session.mount(scheme, _WithTimeout(self.settings.timeout_seconds))
        return client

    def orders(self, lacking: Wanted) -> Iterator[Order]:
        for channels, times in rectangles(lacking):
            levels = sorted({channel.level for channel in channels if channel.level})
            for time in times.tolist():
                run, step = self._run_and_step(channels[0], time)
                query = {
                    "date": f"{to_datetime(run):%Y-%m-%d}",
                    "time": run % 24,
                    "step": step,
                    "param": list(dict.fromkeys(_PARAMETERS[channel.variable.name] for channel in channels)),
                    **({"levtype": "pl", "levelist": levels} if levels else {"levtype": "sfc"}),
                }
                yield Order.of(channels, np.array([time]), [query])

    def _run_and_step(self, channel: Channel, time: int) -> tuple[int, int]:
        hours = channel.variable.accumulation_hours
        return self.static_time(channel) if channel.variable.static else time - hours, hours

    def fetch(self, request: Request, partial: Path) -> bool:
        chatter = io.StringIO()  # The client draws its own progress bar for each file.
        try:
            with contextlib.redirect_stdout(chatter), contextlib.redirect_stderr(chatter):
                self._client.retrieve(request.query, target=str(partial))
        except requests.HTTPError as error:
            if error.response is not None and error.response.status_code == 404:
                raise Gone("HTTP 404") from None
            raise
        except (ValueError, AssertionError) as error:
            if "Cannot find index entries" in str(error):
                raise Gone("not in the index") from None
            raise Transient("a broken index or download") from None
        return True


class OpenDataForecast(OpenDataSource):
    """The steps of the one forecast from `start`."""

    def __init__(self, settings: OpenDataSettings, context: SourceContext, start: int) -> None:
        super().__init__(settings, context)
        self.start = start

    def identity(self) -> dict[str, Any]:
        return {"source": "opendata-forecast"}

    def _run_and_step(self, channel: Channel, time: int) -> tuple[int, int]:
        return self.start, time - self.start
