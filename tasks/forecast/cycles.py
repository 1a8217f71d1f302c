"""The scheduled forecast: waiting for a cycle, and publishing all of its files at once."""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from baguan.storage.errors import BaguanError, Missed, Refused
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease
from baguan.storage.periods import format_time, now, parse_time
from baguan.tasks.core.jobs import Job, State
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.initial import NotPublished
from baguan.tasks.forecast.making import Forecasting
from baguan.tasks.forecast.products import ProductWriter
from baguan.tasks.forecast.settings import OperationsSettings, Product
from baguan.tasks.forecast.writer import Forecast, States, read_netcdf

FORMAT_VERSION = 1
FORECAST, PAGE, NOTE = "forecast.nc", "forecast.html", "forecast.json"
# Writes a forecast's page, given its states and their leads.
PageWriter = Callable[[Path, Forecast, States, Sequence[int]], None]


def published(operations: Folder, since: int) -> dict[int, Folder]:
    """By start. A forecast counts once it has its note."""
    folders = {
        parse_time(name): operations / "forecasts" / name
        for name in (operations / "forecasts").names()
        if name[:4].isdecimal()
    }
    return {start: folder for start, folder in folders.items() if start >= since and folder.exists(NOTE)}


class CycleJob(Job):
    """Forecasts from the newest cycle that has arrived. It fails if the one that is due does not come in time,
    or if a forecast cannot be made, and records that cycle as missed."""

    stage, name = Stage.INGEST, "forecast"

    def __init__(
        self, forecasting: Forecasting, settings: OperationsSettings, operations: Folder, page: PageWriter
    ) -> None:
        self.page = page
        self.forecasting, self.settings, self.operations = forecasting, settings, operations
        self._obstacle = ""
        self.due = self._cycles(now() - settings.due_hours, now() - settings.due_hours - 24)[0]

    def _cycles(self, newest: int, oldest: int) -> list[int]:
        return [hour for hour in range(newest, oldest - 1, -1) if hour % 24 in self.settings.cycles]

    def state(self) -> State:
        return "done" if published(self.operations, self.due) else "pending"

    def run(self, reporter: Reporter) -> bool:
        settings = self.settings
        deadline = time.monotonic() + 60 * settings.wait_minutes
        with Lease(self.operations / "leases" / "forecast", reporter.info):
            worked = self._publish_newest(reporter)
            while self.state() != "done":
                if time.monotonic() >= deadline:
                    raise self._missed()
                reporter.info(
                    f"The cycle of {format_time(self.due)} is late; looking again in {settings.poll_seconds:g} s."
                )
                time.sleep(max(0, min(settings.poll_seconds, deadline - time.monotonic())))
                worked |= self._publish_newest(reporter)
        return worked

    def _record_missed(self, start: int, waited: str, cause: str) -> None:
        note = {"format": FORMAT_VERSION, "start": format_time(start), "waited": waited, "cause": cause}
        (self.operations / "missed").write_json(f"{format_time(start)}.json", note)

    def _missed(self) -> BaguanError:
        self._record_missed(self.due, waited := f"{self.settings.wait_minutes:g} minutes", self._obstacle)
        return Missed(f"The cycle of {format_time(self.due)} is missed, after waiting {waited}. {self._obstacle}")

    def _publish_newest(self, reporter: Reporter) -> bool:
        conditions, oldest = self.forecasting.conditions, now() - self.settings.max_age_hours
        latest, done = conditions.latest(), published(self.operations, oldest)
        self._obstacle = f"The newest analysis is of {format_time(latest)}." if latest else "There is no analysis."
        for start in self._cycles(min(latest or 0, now()), max([oldest, *(start + 1 for start in done)])):
            try:
                if absent := conditions.absent(self.forecasting.input_times([start]), reporter):
                    raise NotPublished(f"The analysis of {format_time(absent[-1])} has not been published.")
                self._publish(start, reporter)
                return True
            except NotPublished as error:
                self._obstacle = str(error) if start >= self.due else self._obstacle
            except Exception as error:
                (self.operations / "unfinished").delete_all()
                self._record_missed(start, "0 minutes", str(error) or repr(error))
                if isinstance(error, BaguanError):
                    kind = Refused if isinstance(error, Refused) else Missed
                    raise kind(f"The cycle of {format_time(start)} is missed. {error}") from None
                raise
        return False

    def _publish(self, start: int, reporter: Reporter) -> None:
        """A local folder is renamed into place. In a bucket, the note is written last."""
        about, target = self.forecasting.model.about, self.operations / "forecasts" / format_time(start)
        products = {f"{name}.{product.format}": product for name, product in self.settings.products.items()}
        writers = {name: ProductWriter(product, about.channels, about.grid) for name, product in products.items()}
        forecast, states = self.forecasting(start, self.settings.lead_hours, reporter)
        # The lease is ours, so what lies here was left by a killed run.
        (unfinished := self.operations / "unfinished").delete_all()
        with tempfile.TemporaryDirectory(prefix="baguan-") as scratch:
            folder = Path(unfinished.url if target.is_local else scratch)
            ProductWriter(Product(format="nc"), about.channels, about.grid).write(
                folder / FORECAST, forecast, states
            )
            for name, writer in writers.items():
                if writer.product.of_ensemble:
                    members = self.forecasting.of_members(writer.product)
                    writer.write(folder / name, *members(start, self.settings.lead_hours, reporter, members=True))
                else:
                    writer.write(folder / name, forecast, read_netcdf(folder / FORECAST, about.channels))
            files = [FORECAST, *writers]
            try:
                leads = self.forecasting.leads(self.settings.lead_hours)
                self.page(folder / PAGE, forecast, read_netcdf(folder / FORECAST, about.channels), leads)
                files.append(PAGE)
            except Exception as error:  # Customers wait for the data, which is sound.
                reporter.warn(f"The forecast goes without its page: {error!r}")
            note = {"format": FORMAT_VERSION, **forecast.attributes, "files": files}
            note |= {"channels": [channel.to_json() for channel in about.channels], "grid": about.grid.to_json()}
            note |= {
                "rim": about.architecture.boundary_width,
                "leads": [min(self.forecasting.model.files), self.settings.lead_hours],
            }
            if target.is_local:
                unfinished.write_json(NOTE, note)
                Path(target.url).parent.mkdir(exist_ok=True)
                shutil.move(folder, target.url)
            else:
                for file in (file for file in folder.rglob("*") if file.is_file()):
                    target.put(file.relative_to(folder).as_posix(), file)
                target.write_json(NOTE, note)
        self.operations.write_json(
            "latest.json", {"format": FORMAT_VERSION, **forecast.attributes, "folder": f"forecasts/{target.name}"}
        )
        (self.operations / "missed").delete(f"{format_time(start)}.json")
        reporter.info(f"The forecast from {format_time(start)} is at {target.url}.")
