"""One forecast from a configuration's finished models."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baguan.flows.pipeline import Pipeline
from baguan.storage.errors import BaguanError
from baguan.storage.periods import Period, format_time, parse_time
from baguan.storage.series import Series
from baguan.storage.variables import Channel
from baguan.storage.zarr_layout import ORIGIN
from baguan.tasks.forecast.ensemble import mean_of, routes_to
from baguan.tasks.forecast.model_files import WEIGHTS, load_forecaster
from baguan.tasks.forecast.rollout import rollout
from baguan.tasks.forecast.writer import Forecast, check_destination, write_forecast
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.fortnights import FORTNIGHT_HOURS, Fortnights
from baguan.tasks.training.stage import ForecasterJob
from baguan.tasks.verify.predictors import Trained

_LONGEST_LEAD_DAYS = 366


def parse_lead(text: str, step_hours: int) -> int:
    """In hours, from `72h`, `3d` or `72`."""
    match = re.fullmatch(r"(\d{1,6}) *([hd]?)", text.strip().lower())
    hours = int(match[1]) * (24 if match[2] == "d" else 1) if match else 0
    if not 0 < hours <= 24 * _LONGEST_LEAD_DAYS or hours % step_hours:
        raise BaguanError(
            f"`--lead {text}` must be a multiple of {step_hours} hours up to {_LONGEST_LEAD_DAYS} days, "
            "such as 72h or 3d."
        )
    return hours


def _start(pipeline: Pipeline, init: str) -> int:
    role = pipeline.config.forecast_role
    if init.strip().lower() == "latest" and role in pipeline.ingests:
        archive, inputs = pipeline.ingests[role].archive, _inputs(pipeline)
        for time in reversed(archive.ledger(inputs[0]) if inputs else {}):
            if all(archive.entry(channel, time) for channel in inputs):
                return time
        raise BaguanError(f"The {role} archive holds no analysis yet. `baguan refresh` fetches them.")
    start = parse_time(init)
    if start % pipeline.config.step_hours or start < ORIGIN:
        raise BaguanError(f"`--init {init}` must be at 00, 06, 12 or 18 UTC, in 1940 or later.")
    return start


def _inputs(pipeline: Pipeline) -> list[Channel]:
    return [channel for channel in pipeline.channels if not channel.variable.output_only]


def deliver_forecast(pipeline: Pipeline, init: str, lead: str, out: str | None, reporter: Reporter) -> str:
    """Without `out`, to a NetCDF file under the root. Returns where it is."""
    if out:
        make_forecast(pipeline, init, lead, Path(out), reporter)
        return str(Path(out).resolve())
    init, folder = format_time(_start(pipeline, init)), pipeline.root / "forecasts"
    name = re.sub(r"[^\w.-]", "_", f"{pipeline.config.name}-{init}-{parse_lead(lead, 1)}h.nc")
    if folder.is_local:
        make_forecast(pipeline, init, lead, Path(folder.locate(name)), reporter)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make_forecast(pipeline, init, lead, Path(scratch) / name, reporter)
            folder.fs.put_file(str(Path(scratch) / name), folder.locate(name))
    return folder.locate(name)


def make_forecast(
    pipeline: Pipeline,
    init: str,
    lead: str,
    out: Path,
    reporter: Reporter,
    members: bool = False,
    downstream: str | None = None,
) -> None:
    start = _start(pipeline, init)
    check_destination(out)
    if obstacle := pipeline.obstacle(Stage.ROLLOUT):
        raise BaguanError(f"A forecaster needs {obstacle}. Add it, and train one with `baguan run`.")
    recipe = pipeline.recipe
    kinds = {
        None: recipe.forecaster.jobs.values(),
        "regional": filter(None, [recipe.regional]),
        "subseasonal": recipe.subseasonal,
    }
    if not (jobs := list(kinds.get(downstream, ()))):
        raise BaguanError(
            f"There is no {downstream} model. It needs `recipe: baguan`, and a place in `baguan.downstream`."
        )
    if any(job.state() != "done" for job in jobs):
        raise BaguanError("There is no finished forecaster for these settings and data. `baguan run` trains it.")
    trained, most = Trained("", jobs, recipe.forecaster.pruning), None
    if downstream == "subseasonal":
        leads, states = list(trained.jobs), _fortnights(pipeline, jobs, start, reporter)
    else:
        step = min(trained.jobs)
        leads = list(range(step, parse_lead(lead, step) + 1, step))
        states = _weather(pipeline, trained, start, leads, reporter)
        most = (
            max(map(len, routes_to(leads[-1], list(trained.jobs), trained.pruning).values())) if members else None
        )
    valid, label = torch.from_numpy(jobs[0].statistics.all_valid()), pipeline.experiment.data_label

    def checked() -> Iterator[tuple[int, np.ndarray]]:
        for done, (hours, state) in enumerate(zip(leads, states, strict=True), start=1):
            if not (state.isfinite().cpu() | ~valid).all():
                raise BaguanError(f"The forecast blew up after {hours} h. Choose a shorter `--lead`.")
            yield hours, (state if most else mean_of(state)).cpu().numpy()
            reporter.progress(done, len(leads))

    attributes = {
        "title": "Baguan forecast" + (" of a SIMULATED atmosphere" if label == "simulated" else ""),
        "data": label,
        "baguan_model": " ".join(job.output.digest(WEIGHTS) for job in jobs),
    }
    mean_hours = FORTNIGHT_HOURS if downstream == "subseasonal" else 0
    write_forecast(
        out, Forecast(pipeline.channels, jobs[0].experiment.grid, start, attributes, most, mean_hours), checked()
    )


def _weather(
    pipeline: Pipeline, trained: Trained, start: int, leads: list[int], reporter: Reporter
) -> Iterator[Tensor]:
    """(members, channels, rows, cols) at each lead."""

    def initial(role: str) -> np.ndarray:
        return _analyses(pipeline, role, Period(((start, start + 1),)), _inputs(pipeline), reporter).read([start])

    ensemble, role, given = trained.ensemble(), pipeline.config.forecast_role, None
    if (regional := pipeline.recipe.regional) and regional in trained.jobs.values():
        role, given = (
            "fine",
            regional.outer_model().tokens_for(ensemble.models[6], regional.experiment.grid, initial(role)),
        )
    return (members[:, 0] for members in ensemble.forecast(initial(role), np.array([start]), leads, given))


def _fortnights(
    pipeline: Pipeline, jobs: Sequence[ForecasterJob], start: int, reporter: Reporter
) -> Iterator[Tensor]:
    """The two-week means themselves: each model's anomaly, and the climatology of its two weeks."""
    if start % 12:
        raise BaguanError("A subseasonal forecast starts at 00 or 12 UTC.")
    before = Period(((start - FORTNIGHT_HOURS + 1, start + 1),))
    series = Fortnights.of(pipeline.statistics, _analyses(pipeline, "coarse", before, pipeline.channels, reporter))
    initial, limits = series.read([start]), torch.tensor([channel.variable.limits for channel in series.channels])
    for job in jobs:
        model = load_forecaster(job.output, pipeline.config.runtime)
        anomaly = next(rollout(model, initial, np.array([start]), 1)).cpu()
        yield (anomaly + torch.from_numpy(series.normal(start + model.lead_hours))).clamp(
            *limits.T[:, :, None, None]
        )


def _analyses(
    pipeline: Pipeline, role: str, period: Period, channels: Sequence[Channel], reporter: Reporter
) -> Series:
    """Ingested now if they lie outside the periods."""
    ingest, grid = pipeline.ingest_of(role, period, channels, allow_gaps=False), pipeline.ingests[role].archive.grid
    try:
        if ingest.archive.grid != grid:
            raise BaguanError(f"Its grid ({ingest.archive.grid}) is not the model's ({grid}).")
        ingest.check(reporter)
    except BaguanError as error:
        raise BaguanError(
            f"There is no analysis to start from at {format_time(period.spans[0][1] - 1)}. {error}"
        ) from None
    for job in ingest.jobs:
        job.run(reporter)
    return ingest.series(channels, period)
