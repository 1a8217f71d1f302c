"""The synthesis stage: the coarse-only years, super-resolved into an archive of their own."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from baguan.models.downscaler import Downscaler
from baguan.storage.archive import Archive, Origin
from baguan.storage.errors import BaguanError, Unfinished
from baguan.storage.fingerprint import digest_bytes, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.periods import format_time, split_by_calendar
from baguan.storage.series import Series
from baguan.storage.threads import in_background
from baguan.storage.variables import Channel
from baguan.tasks.core.jobs import Cost, PartitionJob, listed
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.ingest.experiment import Experiment
from baguan.tasks.ingest.stage import archived_bytes, partition_unit
from baguan.tasks.model.interpolation import interpolate
from baguan.tasks.superres.coarse import coarse_series
from baguan.tasks.superres.settings import SynthesisSettings
from baguan.tasks.superres.stage import Finished, LoadedModels, SuperresJob, downscaling_cost

_VERSION = 1
_PREFIX = "synthetic-"
_COMPRESSION = {"grib": 0.45, "exact": 0.65}
# The shards that may wait to be rounded, encoded and written while the device makes the next.
_SHARDS_WAITING = 4


class CoarseStates:
    """States (time, channels, rows, cols) without NaN. They go to the device once, for all the models."""

    def __init__(self, values: np.ndarray, times: np.ndarray) -> None:
        self.values, self.times = values, times
        self._uploaded: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """With their hours of the day."""
        if device not in self._uploaded:
            states, hours = (torch.from_numpy(one).to(device) for one in (self.values, self.times % 24))
            self._uploaded[device] = states, hours
        return self._uploaded[device]


def super_resolve(job: Finished, model: Downscaler, coarse: CoarseStates) -> np.ndarray:
    """The job's fine fields (time, rows, cols)."""
    states, hours = coarse.on(model.mean.device)
    fields = model.downscale(states[:, job.reads], hours, job.settings.overlap)
    if not (fields.isfinite() | ~model.valid).all():
        raise BaguanError(
            f"The model for {job.channel.name} gave non-finite values near {format_time(coarse.times[0])}. "
            "Retrain it with a lower `superres.learning_rate`."
        )
    return fields.cpu().numpy()


def merely_interpolate(job: SuperresJob, coarse: np.ndarray) -> np.ndarray:
    """As `super_resolve`, with the same bounds and mask."""
    assert job.experiment.coarse is not None
    fields = interpolate(
        coarse[:, job.reads][:, job.index], job.experiment.coarse.archive.grid, job.experiment.grid
    )
    return np.where(job.statistics.valid(job.index), fields.clip(*job.channel.variable.limits), np.float32("nan"))


def rounded_like_grib(field: np.ndarray) -> np.ndarray:
    """To multiples of the power of two at or just above 1/65,536 of its range, as 16-bit GRIB packing has."""
    spread = float(np.nanmax(field) - np.nanmin(field))
    if not spread > 1e-30:
        return field
    step = np.float32(2.0 ** math.ceil(math.log2(spread / 2**16)))
    return np.round(field / step) * step


class Synthesis:
    """An archive belongs to one set of models and one coarse archive, so no run overwrites another's.
    Channels whose model is unchanged are linked, or else copied, from the archives of other sets."""

    def __init__(self, experiment: Experiment, models: Sequence[SuperresJob], settings: SynthesisSettings) -> None:
        assert experiment.coarse is not None
        self.experiment, self.coarse_ingest, self.models = experiment, experiment.coarse, models
        self.settings = settings
        # Whether another process has just found it complete.
        self.vouched_for = False

    @cached_property
    def _behaviours(self) -> dict[Channel, str]:
        learned = self.settings.method == "superres"
        decisive = {job.channel: job.behaviour() if learned else job.statistics.digest() for job in self.models}
        version = self.experiment.revisions.get(Stage.SYNTHESIS, _VERSION)
        return {channel: fingerprint([version, self.settings.precision, one]) for channel, one in decisive.items()}

    @cached_property
    def archive(self) -> Archive:
        experiment, coarse = self.experiment, self.coarse_ingest.archive
        identity = [coarse.folder.name, experiment.grid.to_json(), list(self._behaviours.values())]
        attributes = {
            "source": "super-resolved by Baguan"
            if self.settings.method == "superres"
            else "interpolated by Baguan",
            "data": f"synthetic, from {experiment.data_label} data",
        }
        folder = experiment.root / "archives" / f"{_PREFIX}{fingerprint(identity)}"
        return Archive(folder, experiment.grid, coarse.step_hours, attributes)

    @cached_property
    def coarse(self) -> Series:
        return coarse_series(self.experiment, self.experiment.periods.synthetic)

    @cached_property
    def jobs(self) -> list["SynthesisJob"]:
        times = self.experiment.periods.synthetic.times(self.coarse_ingest.step_hours)
        partitions = split_by_calendar(times, partition_unit(self.experiment.grid))
        return [SynthesisJob(self, label, part) for label, part in partitions.items()]

    def tokens(self, times: np.ndarray) -> dict[Channel, dict[int, str]]:
        """What each field is made from: its model and all the coarse channels that it reads."""
        coarse = self.coarse

        @cache
        def states(inputs: tuple[Channel, ...]) -> dict[int, str]:
            return {
                time: " ".join(entry.digest for c in inputs if (entry := coarse.archive.entry(c, time)))
                for time in times[coarse.has(times)].tolist()
            }

        return {
            job.channel: {
                time: digest_bytes(f"{self._behaviours[job.channel]} {state}".encode())
                for time, state in states(job.experiment.channels).items()
            }
            for job in self.models
        }

    def siblings(self) -> list[Archive]:
        """Also under the root from which `start_from` brought a model."""
        roots = dict.fromkeys(
            [self.experiment.root.url, *(job.output.folder.url.rsplit("/", 2)[0] for job in self.models)]
        )
        folders = (Folder(root) / "archives" for root in roots)
        opened = (Archive.open(one / name) for one in folders for name in one.names() if name.startswith(_PREFIX))
        own = self.archive
        return [one for one in opened if one and one.layout == own.layout and one.folder != own.folder]

    def series(self) -> Series:
        if unfinished := [job.name for job in self.jobs if not self.vouched_for and job.lacking]:
            raise Unfinished(unfinished[0])
        return Series(self.archive, self.experiment.channels, self.coarse.times)


def _matching(archive: Archive, channel: Channel, tokens: dict[int, str]) -> set[int]:
    stored = archive.stored(channel, list(tokens))
    return {time for time, entry in stored.items() if entry.origin.token == tokens[time]}


class SynthesisJob(PartitionJob):
    stage = Stage.SYNTHESIS

    def __init__(self, synthesis: Synthesis, label: str, times: np.ndarray) -> None:
        self.synthesis, self.label, self.times = synthesis, label, times
        self.name = f"synthesis {label}"

    @property
    def archive(self) -> Archive:
        return self.synthesis.archive

    def find_lacking(self) -> dict[Channel, dict[int, str]]:
        """The token that each absent or outdated field should have."""
        lacking = {}
        for channel, tokens in self.synthesis.tokens(self.times).items():
            current = _matching(self.synthesis.archive, channel, tokens)
            if rest := {time: token for time, token in tokens.items() if time not in current}:
                lacking[channel] = rest
        return lacking

    def field_count(self) -> int:
        return self.synthesis.coarse.has(self.times).sum() * len(self.synthesis.models)

    def reason(self) -> str:
        return f"{listed([channel.name for channel in self.lacking])} not yet made from these models and data"

    def cost(self) -> Cost:
        synthesis, fields = self.synthesis, len(self.times) * len(self.synthesis.models)
        cost = downscaling_cost(synthesis.models, len(self.times))
        cost.kept = archived_bytes(synthesis.experiment.grid, fields, _COMPRESSION[synthesis.settings.precision])
        return cost

    def fill(self, reporter: Reporter) -> bool:
        synthesis, archive = self.synthesis, self.archive
        archive.declare(synthesis.experiment.channels, int(self.times[-1]))
        siblings, runtime = synthesis.siblings(), synthesis.experiment.runtime
        models = LoadedModels(runtime)
        # Whole runs are made even if part is stored: rounding may depend on what is batched together.
        runs = [np.array(run) for _, run in archive.by_shard(self.times[synthesis.coarse.has(self.times)])]
        # A model that does not stay in memory is read once for as many coarse states as do.
        at_once = int(np.clip(runtime.memory_gb * 1e9 / 2 // (len(runs[0]) * synthesis.coarse.state_bytes), 1, 8))
        with in_background(_SHARDS_WAITING) as later:
            for first in range(0, len(runs), at_once):
                coarse = cache(lambda index: CoarseStates(synthesis.coarse.read(runs[index]), runs[index]))
                indices = range(first, min(first + at_once, len(runs)))
                for number, job in enumerate(synthesis.models, start=1):
                    model = cache(partial(models.__getitem__, job))
                    for index in indices:
                        if store := self._make(job, model, partial(coarse, index), runs[index], siblings):
                            later(store)
                    done = first * len(synthesis.models) + number * len(indices)
                    reporter.progress(done, len(runs) * len(synthesis.models), job.channel.name)
        return True

    def _make(
        self,
        job: SuperresJob,
        model: Callable[[], Downscaler],
        coarse: Callable[[], CoarseStates],
        run: np.ndarray,
        siblings: list[Archive],
    ) -> Callable[[], None] | None:
        """Returns what is left to do on the host, if anything is."""
        channel, wanted = job.channel, self.lacking.get(job.channel, {})
        if not (tokens := {time: wanted[time] for time in run.tolist() if time in wanted}):
            return None
        fields: Iterable[np.ndarray]
        if donor := next((one for one in siblings if _matching(one, channel, tokens) == tokens.keys()), None):
            if self.archive.link(donor, channel, list(tokens)):
                return None
            fields = donor.read(channel, list(tokens))
        else:
            learned = self.synthesis.settings.method == "superres"
            whole = super_resolve(job, model(), coarse()) if learned else merely_interpolate(job, coarse().values)
            fields = (field for time, field in zip(run.tolist(), whole, strict=True) if time in tokens)
            if self.synthesis.settings.precision == "grib":
                fields = (rounded_like_grib(field).clip(*channel.variable.limits) for field in fields)
        origins = [Origin(token, job.name) for token in tokens.values()]
        return partial(self.archive.write, channel, list(tokens), fields, origins)
