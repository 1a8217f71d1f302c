"""One forecast from a configuration's finished model."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from baguan.flows.pipeline import Pipeline
from baguan.storage.errors import BaguanError
from baguan.storage.periods import Period, format_time, parse_time
from baguan.storage.zarr_layout import ORIGIN
from baguan.tasks.forecast.model_files import WEIGHTS, load_forecaster
from baguan.tasks.forecast.rollout import rollout
from baguan.tasks.forecast.writer import check_destination, write_forecast
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import LEAD_HOURS

_LONGEST_LEAD_DAYS = 366


def parse_lead(text: str) -> int:
    """In hours, from `72h`, `3d` or `72`."""
    match = re.fullmatch(r"(\d{1,6}) *([hd]?)", text.strip().lower())
    hours = int(match[1]) * (24 if match[2] == "d" else 1) if match else 0
    if not 0 < hours <= 24 * _LONGEST_LEAD_DAYS or hours % LEAD_HOURS:
        raise BaguanError(
            f"`--lead {text}` must be a multiple of {LEAD_HOURS} hours up to {_LONGEST_LEAD_DAYS} days, "
            "such as 72h or 3d."
        )
    return hours


def _start(pipeline: Pipeline, init: str) -> int:
    if init.strip().lower() == "latest" and "fine" in pipeline.ingests:
        archive, inputs = (
            pipeline.ingests["fine"].archive,
            [c for c in pipeline.channels if not c.variable.output_only],
        )
        for time in reversed(archive.ledger(inputs[0]) if inputs else {}):
            if all(archive.entry(channel, time) for channel in inputs):
                return time
        raise BaguanError("The fine archive holds no analysis yet. `baguan refresh` fetches them.")
    start = parse_time(init)
    if start % pipeline.config.step_hours or start < ORIGIN:
        raise BaguanError(f"`--init {init}` must be at 00, 06, 12 or 18 UTC, in 1940 or later.")
    return start


def deliver_forecast(pipeline: Pipeline, init: str, lead: str, out: str | None, reporter: Reporter) -> str:
    """Without `out`, to a NetCDF file under the root. Returns where it is."""
    if out:
        make_forecast(pipeline, init, lead, Path(out), reporter)
        return str(Path(out).resolve())
    init, folder = format_time(_start(pipeline, init)), pipeline.root / "forecasts"
    name = re.sub(r"[^\w.-]", "_", f"{pipeline.config.name}-{init}-{parse_lead(lead)}h.nc")
    if folder.is_local:
        make_forecast(pipeline, init, lead, Path(folder.locate(name)), reporter)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make_forecast(pipeline, init, lead, Path(scratch) / name, reporter)
            folder.fs.put_file(str(Path(scratch) / name), folder.locate(name))
    return folder.locate(name)


def make_forecast(pipeline: Pipeline, init: str, lead: str, out: Path, reporter: Reporter) -> None:
    start, steps = _start(pipeline, init), parse_lead(lead) // LEAD_HOURS
    check_destination(out)
    if obstacle := pipeline.obstacle(Stage.ROLLOUT):
        raise BaguanError(f"A forecaster needs {obstacle}. Add it, and train one with `baguan run`.")
    job = pipeline.forecasters[Stage.ROLLOUT]
    if job.state() != "done":
        raise BaguanError("There is no finished forecaster for these settings and data. `baguan run` trains it.")
    stored = load_forecaster(job.output, pipeline.config.runtime)
    initial = _analysis(pipeline, start, stored.model.inputs, reporter)

    def states() -> Iterator[tuple[int, np.ndarray]]:
        for step, state in enumerate(rollout(stored.model, initial, np.array([start]), steps), start=1):
            if not state[0][stored.model.valid].isfinite().all():
                raise BaguanError(f"The forecast blew up after {step * LEAD_HOURS} h. Choose a shorter `--lead`.")
            yield step * LEAD_HOURS, state[0].cpu().numpy()
            reporter.progress(step, steps)

    label = stored.description["data"]
    attributes = {
        "title": "Baguan forecast" + (" of a SIMULATED atmosphere" if label == "simulated" else ""),
        "data": label,
        "baguan_model": job.output.digest(WEIGHTS),
    }
    write_forecast(out, states(), stored.channels, stored.grid, start, attributes)


def _analysis(pipeline: Pipeline, start: int, inputs: int, reporter: Reporter) -> np.ndarray:
    """The fine source's state at the start, ingested now if it lies outside the periods."""
    moment, channels = Period(((start, start + 1),)), pipeline.channels[:inputs]
    ingest = pipeline.ingest_of("fine", moment, channels, allow_gaps=False)
    try:
        if ingest.archive.grid != pipeline.experiment.grid:
            raise BaguanError(f"Its grid ({ingest.archive.grid}) is not the model's ({pipeline.experiment.grid}).")
        ingest.check(reporter)
    except BaguanError as error:
        raise BaguanError(f"There is no analysis to start from at {format_time(start)}. {error}") from None
    for job in ingest.jobs:
        job.run(reporter)
    return ingest.series(channels, moment).read([start])
