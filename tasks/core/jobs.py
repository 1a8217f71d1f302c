"""A job is one named, resumable piece of work that knows from storage alone whether it is done."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import resources
from typing import Any, ClassVar, Literal

from baguan.storage.archive import Archive
from baguan.storage.checkpoints import Checkpoints
from baguan.storage.errors import BaguanError, NotReady
from baguan.storage.fingerprint import digest_bytes, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease
from baguan.storage.outputs import Output
from baguan.storage.variables import Channel
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage

State = Literal["done", "partial", "pending"]


@dataclass
class Cost:
    """In bytes, but for `flops`. What is `kept` in the root or `kept_raw` in the scratch folder stays there, while
    `checkpoints` and `scratch` exist only as long as the job runs."""

    transfer: float = 0
    kept: float = 0
    kept_raw: float = 0
    checkpoints: float = 0
    scratch: float = 0
    ssd: float = 0
    host_memory: float = 0
    # Of all ranks of a node together, and only what cannot be done without.
    node_memory: float = 0
    gpu_memory: float = 0
    flops: float = 0


class Job(ABC):
    stage: Stage
    name: str

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def run(self, reporter: Reporter) -> bool:
        """Finish the job. Returns False if there was nothing to do."""

    def reload(self) -> None:  # noqa: B027
        """Forget what was seen in storage, since another process has worked on it."""

    def cost(self) -> Cost:
        """An estimate from grids, periods and network sizes alone."""
        return Cost()


class PartitionJob(Job):
    """Fills an archive's month or year, which `label` names."""

    label: str
    _lacking: Mapping[Channel, Any] | None = None

    @property
    @abstractmethod
    def archive(self) -> Archive: ...

    @abstractmethod
    def field_count(self) -> int:
        """Of the whole partition."""

    @abstractmethod
    def find_lacking(self) -> Mapping[Channel, Sized]:
        """The times of each channel that are absent or outdated."""

    @abstractmethod
    def fill(self, reporter: Reporter) -> bool:
        """Store what is lacking. Returns whether anything changed."""

    @abstractmethod
    def reason(self) -> str:
        """What it lacks, for `plan`."""

    @property
    def lacking(self) -> Any:
        if self._lacking is None:
            self._lacking = self.find_lacking()
        return self._lacking

    def state(self) -> State:
        try:
            todo = sum(map(len, self.lacking.values()))
        except NotReady:
            return "pending"
        return "done" if not todo else "partial" if todo < self.field_count() else "pending"

    def reload(self) -> None:
        self.archive.reload()
        self._lacking = None

    def run(self, reporter: Reporter) -> bool:
        if not self.lacking:
            return False
        with Lease(self.archive.folder / "leases" / f"partition-{self.label}", reporter.info):
            self.reload()
            worked = bool(self.lacking) and self.fill(reporter)
            self._lacking = {}
        return worked


class OutputJob(Job):
    """A job whose result is one folder, named by the fingerprint of its inputs.

    An `inherited` output, with its place, stands for the job's own whatever its inputs now are.
    """

    # Raise it when a change to the code changes the result.
    version: ClassVar[int] = 1
    # The keys of the config by which `plan` explains a rerun. They explain; `inputs` decide.
    setting_keys: Sequence[str] = ()
    # The packages, besides its own, whose code makes the result.
    uses: ClassVar[tuple[str, ...]] = ()
    # Set by `--redo`.
    revision: str | None = None

    def __init__(
        self, root: Folder, stage: Stage, subject: str = "", inherited: tuple[str, Output] | None = None
    ) -> None:
        self.root, self.stage, self.subject, self.inherited = root, stage, subject, inherited
        self.name = f"{stage} {subject}".strip()
        self.place_prefix = f"{stage}/{subject}-" if subject else f"{stage}/"

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """The settings and content digests that decide the result. Raises NotReady while one is missing."""

    @abstractmethod
    def build(self, reporter: Reporter) -> None:
        """Write the files of `self.output`."""

    def overrides(self) -> dict[str, Any]:
        """Sections of the config of which this job has a version of its own."""
        return {}

    @cached_property
    def decided_by(self) -> dict[str, Any]:
        if self.inherited:
            return (self.output.manifest() or {})["inputs"]
        revision = {"revision": self.revision} if self.revision else {}
        return {"job": self.name, "version": self.version, **revision, **self.inputs()}

    @property
    def code(self) -> tuple[str, ...]:
        return (type(self).__module__.rpartition(".")[0], *self.uses)

    @cached_property
    def place(self) -> str:
        """The output's folder under the root."""
        return self.inherited[0] if self.inherited else f"{self.place_prefix}{fingerprint(self.decided_by)}"

    @cached_property
    def output(self) -> Output:
        return self.inherited[1] if self.inherited else Output(self.root / self.place, self.name)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.output.folder / "checkpoints")

    def state(self) -> State:
        try:
            if self.output.manifest():
                return "done"
        except NotReady:
            return "pending"
        return "pending" if self.checkpoints.step() is None else "partial"

    def run(self, reporter: Reporter, build: Callable[[Reporter], None] | None = None) -> bool:
        """`build` takes the place of the job's own, as when other processes do the work."""
        output = self.output
        if output.manifest():
            return False
        if self.inherited:
            raise BaguanError(
                f"{output.folder.url}, which `start_from` relies on, has gone. Run the command again."
            )
        with Lease(self.root / "leases" / self.place, reporter.info) as self.lease:
            if output.manifest():
                return False
            output.begin()
            (build or self.build)(reporter)
            self.lease.check()
            output.commit(self.decided_by, source_digests(*self.code))
            self.checkpoints.folder.delete_all()
        return True


@cache
def source_digests(*packages: str) -> dict[str, str]:
    """Of their files, by their paths in the checkout."""
    return {
        f"{package.removeprefix('baguan.').replace('.', '/')}/{file.name}": digest_bytes(file.read_bytes())
        for package in packages
        for file in resources.files(package).iterdir()
        if file.name.endswith((".py", ".html"))
    }


def listed(words: Sequence[str], most: int = 4) -> str:
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
