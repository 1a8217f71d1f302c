"""`baguan check` and `baguan clean`."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence

from baguan.storage.archive import Archive
from baguan.storage.checkpoints import Checkpoints
from baguan.storage.errors import BaguanError, DamagedData, NotReady
from baguan.storage.folder import Folder
from baguan.storage.outputs import MANIFEST, Output
from baguan.storage.usage import Uses, running
from baguan.storage.variables import Channel
from baguan.tasks.config.loading import load_config
from baguan.tasks.core.jobs import OutputJob
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.training.job import TENSORBOARD
from baguan.tasks.training.lineage import INHERITED


def _output_jobs(pipeline: Pipeline) -> Iterator[OutputJob]:
    jobs = (job for stage in Stage if not pipeline.obstacle(stage) for job in pipeline.jobs(stage))
    return (job for job in jobs if isinstance(job, OutputJob))


def find_damage(pipeline: Pipeline, reporter: Reporter) -> list[str]:
    """Read all that the config has stored. What is damaged stops counting as done."""
    ingests = itertools.chain(pipeline.ingests.values(), *pipeline.past_forecasts.values())
    archives = [(ingest.archive, list(ingest.wanted)) for ingest in ingests]
    # By the config's record, since damage further up hides which outputs follow from it.
    archives += [
        (archive, list(pipeline.channels))
        for place in pipeline.uses.places()
        if place.startswith("archives/") and (archive := Archive.open(pipeline.root / place))
    ]
    places = pipeline.uses.places()
    places += [
        f"{place}/{stage}/{name}"
        for place in places
        if place.startswith(f"{INHERITED}/")
        for stage in (pipeline.root / place).names()
        for name in (pipeline.root / place / stage).names()
    ]
    damage = [text for place in places for text in _damaged_output(pipeline.root, place)]
    for archive, channels in archives:
        damage += _damaged_shards(archive, channels, reporter)
    return damage


def _damaged_shards(archive: Archive, channels: Sequence[Channel], reporter: Reporter) -> Iterator[str]:
    shards = [(channel, run) for channel in channels for _, run in archive.by_shard(list(archive.ledger(channel)))]
    for done, (channel, times) in enumerate(shards, start=1):
        try:
            archive.read(channel, times)
        except (DamagedData, NotReady) as error:
            yield str(error)
        reporter.progress(done, len(shards), archive.folder.name)


def _damaged_output(root: Folder, place: str) -> Iterator[str]:
    output = Output(root / place, place)
    for name in Checkpoints(output.folder / "checkpoints").drop_damaged():
        yield f"{output.folder.locate('checkpoints')}/{name} was damaged and is dropped."
    if manifest := output.manifest():
        try:
            for name in manifest["files"]:
                output.read(name)
        except DamagedData as error:
            yield str(error)
    elif output.folder.exists(MANIFEST):
        output.folder.delete(MANIFEST)
        yield f"{output.folder.url} is incomplete. `baguan run` will now rebuild it."


def _as_written(pipeline: Pipeline) -> Pipeline | None:
    """Of the config's file without any `--set`, on the same root. None if the file alone describes no run."""
    try:
        config = load_config(pipeline.config.file, [f"root={pipeline.config.root}"])
    except BaguanError:
        return None
    return Pipeline(config, read_only=True)


class Cleaning:
    """The outputs under a root that no other config has used, and that this one needs neither as its file reads nor
    with its `--set` changes."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.root, self.uses = pipeline.root, pipeline.uses
        self._require_quiet()
        recorded = self.uses.places()
        self._needed = {place for place in recorded if place.startswith(("archives/", "report/study_"))}
        for one in filter(None, [pipeline, _as_written(pipeline)]):
            self._needed.update(one.inherited_places(), *(self._places_of(j, recorded) for j in _output_jobs(one)))
            # A stage that the config cannot reach just now says nothing about its outputs.
            blocked = [stage.value for stage in Stage if one.obstacle(stage)]
            self._needed |= {place for place in recorded if place.partition("/")[0] in blocked}
        self.others = [uses for uses in Uses.everyone(self.root) if uses != self.uses]
        self.removable = {
            place: sum(size for folder in self._folders(place) for size in folder.sizes().values())
            for place in self._unused()
        }

    @staticmethod
    def _places_of(job: OutputJob, recorded: list[str]) -> set[str]:
        with contextlib.suppress(NotReady):
            return {job.place}
        # Its inputs are being rebuilt, and may come out as they were.
        return {place for place in recorded if place.startswith(job.place_prefix)}

    def _unused(self) -> list[str]:
        others = (uses for uses in Uses.everyone(self.root) if uses != self.uses)
        kept = self._needed.union(*(uses.places() for uses in others))
        # Only what Baguan itself named: a root may hold its user's files too.
        stored = [
            f"{stage}/{name}"
            for stage in (*Stage, INHERITED)
            for name in (self.root / stage).names()
            if re.fullmatch(r"([\w+.-]+-)?[0-9a-f]{16}", name)
        ]
        return [place for place in stored if place not in kept]

    def _folders(self, place: str) -> list[Folder]:
        return [self.root / place, self.root / TENSORBOARD / place, self.root / "leases" / place]

    def _require_quiet(self) -> None:
        if runs := running(self.root):
            raise BaguanError(
                "Process {pid} on {host} is running on this root. Clean when it has finished.".format(**runs[0])
            )

    def remove(self) -> None:
        # Looked at again, since the user may have taken long to agree.
        self._require_quiet()
        for place in self.removable.keys() & self._unused():
            (self.root / place).delete(MANIFEST)
            for folder in self._folders(place):
                folder.delete_all()
        for place in set(self.uses.places()) - self._needed:
            self.uses.forget(place)
