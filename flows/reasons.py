"""Why a task must run: which setting or input has changed since this config last ran it."""

import json
from typing import Any

from baguan.flows.config import Config
from baguan.storage.errors import NotReady, Unfinished
from baguan.storage.periods import describe_times
from baguan.storage.usage import Uses
from baguan.tasks.ingest.stage import IngestJob
from baguan.tasks.jobs import Job, OutputJob
from baguan.tasks.stages import Stage
from baguan.tasks.superres.stage import SuperresJob, TrunkJob
from baguan.tasks.superres.synthesis import SynthesisJob

_MODEL = ("seed", "variables", "statics", "periods.validation")
_FORECASTER: tuple[str, ...] = (
    *_MODEL,
    "periods.train",
    "forecaster.network",
    "forecaster.partitions",
    "forecaster.reuse_samples",
)
_FORECASTER += (
    "recipe",
    "start_from",
    "boundary.width",
    "forecaster.insolation",
    "baguan.decoder",
    "baguan.pretraining",
    "baguan.mask_ratio",
    "baguan.leads",
)
_KEYS: dict[Stage, tuple[str, ...]] = {
    Stage.INGEST: ("periods.test", "evaluate.period", "evaluate.stations.source"),
    Stage.STATISTICS: ("periods.train",),
    Stage.SUPERRES: (*_MODEL, "periods.train", "periods.superres", "superres"),
    Stage.PRETRAIN: (*_FORECASTER, "forecaster.pretrain"),
    Stage.FINETUNE: (*_FORECASTER, "periods.synthetic", "synthesis", "forecaster.finetune"),
    Stage.ROLLOUT: (*_FORECASTER, "periods.synthetic", "synthesis", "forecaster.rollout", "baguan.iterations"),
    Stage.DOWNSTREAM: (
        *_FORECASTER,
        "periods.superres",
        "baguan.regional",
        "baguan.interleaved",
        "baguan.subseasonal",
    ),
    Stage.EVALUATE: ("variables", "periods.test", "evaluate", "baguan.members", "baguan.extra_steps"),
    Stage.REPORT: (),
}
_MOST_NAMED = 4


def _flattened(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def settings_of(job: OutputJob, config: Config) -> dict[str, Any]:
    """The settings that bear on a job, under the keys that `--set` takes. They explain; fingerprints decide."""
    settings = config.model_dump(mode="json") | {
        "variables": [channel.name for channel in config.channels()],
        "statics": [channel.name for channel in config.static_channels()],
    }
    if isinstance(job, SuperresJob | TrunkJob):
        settings["superres"] = job.settings.model_dump(mode="json") | {"trunk_steps": config.superres.trunk_steps}
    starts = tuple(f"{key}." for key in _KEYS[job.stage])
    return {key: value for key, value in _flattened(settings).items() if f"{key}.".startswith(starts)}


def _listed(words: list[str]) -> str:
    more = len(words) - _MOST_NAMED
    return ", ".join(words[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _change(key: str, old: Any, new: Any) -> str:
    values = f" from {json.dumps(old)} to {json.dumps(new)}"
    return f"{key} changed{values if len(values) < 70 else ''}"


def reason_for(job: Job, config: Config, uses: Uses) -> str:
    """For a job that is not done."""
    try:
        if isinstance(job, IngestJob):
            return _lacking_fields(job)
        if isinstance(job, SynthesisJob):
            return f"{_listed([channel.name for channel in job.lacking])} not yet made from these models and data"
        assert isinstance(job, OutputJob)
        return _output_reason(job, config, uses)
    except NotReady as error:
        return _waiting(error)


def _waiting(error: NotReady) -> str:
    return f"follows `{error.task}`" if isinstance(error, Unfinished) else str(error)


def _lacking_fields(job: IngestJob) -> str:
    archive = job.ingest.archive
    replaced = [channel.name for channel, times in job.lacking.items() if archive.stored(channel, times)]
    if replaced:
        return f"the files that hold {_listed(replaced)} changed"
    channel, times = next(iter(job.lacking.items()))
    when = "" if channel.variable.static else f" at {describe_times(times, archive.step_hours, most=2)}"
    return f"the archive lacks {_listed([channel.name for channel in job.lacking])}{when}"


def _output_reason(job: OutputJob, config: Config, uses: Uses) -> str:
    notes = {place: uses.note(place) for place in uses.places() if place.startswith(job.place_prefix)}
    last = max(
        (note for note in notes.values() if note and "settings" in note), key=lambda note: note["at"], default=None
    )
    changes = [
        _change(key, last["settings"].get(key), value)
        for key, value in settings_of(job, config).items()
        if last and last["settings"].get(key) != value
    ]
    try:
        inputs = json.loads(json.dumps(job.decided_by))
    except NotReady as error:
        return "; ".join(filter(None, [_listed(changes), _waiting(error)]))
    if (step := job.checkpoints.step()) is not None:
        return f"continues from its checkpoint at step {step}"
    if job.place in notes:
        return "it did not finish, or its output was deleted or damaged"
    if last is None:
        return "it has not run yet"
    if changes:
        return _listed(changes)
    changed = [key for key, value in inputs.items() if last["inputs"].get(key) != value]
    return "Baguan now computes it differently" if "version" in changed else f"its {_listed(changed)} changed"
