"""A job is one named, resumable piece of work that knows from storage alone whether it is done."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, Literal

from baguan.storage.checkpoints import Checkpoints
from baguan.storage.errors import BaguanError, NotReady
from baguan.storage.fingerprint import fingerprint
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease
from baguan.storage.outputs import Output
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage

State = Literal["done", "partial", "pending"]


class Job(ABC):
    stage: Stage
    name: str

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def run(self, reporter: Reporter) -> bool:
        """Finish the job. Returns False if there was nothing to do."""

    def look_again(self) -> None:  # noqa: B027
        """Forget what was seen in storage, since another process has worked on it."""


class OutputJob(Job):
    """A job whose result is one folder, named by the fingerprint of its inputs."""

    # Raise it when a change to the code changes the result.
    version: ClassVar[int] = 1
    adopted = False

    def __init__(self, root: Folder, stage: Stage, subject: str = "") -> None:
        self.root, self.stage, self.subject = root, stage, subject
        self.name = f"{stage} {subject}".strip()
        self.place_prefix = f"{stage}/{subject}-" if subject else f"{stage}/"

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """The settings and content digests that decide the result. Raises NotReady while one is missing."""

    @abstractmethod
    def build(self, reporter: Reporter) -> None:
        """Write the files of `self.output`."""

    @cached_property
    def decided_by(self) -> dict[str, Any]:
        return {"job": self.name, "version": self.version, **self.inputs()}

    @cached_property
    def place(self) -> str:
        """The output's folder under the root."""
        return f"{self.place_prefix}{fingerprint(self.decided_by)}"

    @cached_property
    def output(self) -> Output:
        return Output(self.root / self.place, self.name)

    def adopt(self, place: str, output: Output) -> None:
        """Take a finished output for this job's, whatever the job's own inputs now are."""
        self.__dict__.update(place=place, output=output, decided_by=(output.manifest() or {})["inputs"])
        self.adopted = True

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

    def run(self, reporter: Reporter) -> bool:
        output = self.output
        if output.manifest():
            return False
        if self.adopted:
            raise BaguanError(
                f"{output.folder.url}, which `start_from` relies on, has gone. Run the command again."
            )
        with Lease(self.root / "leases" / self.place, reporter.info) as self.lease:
            if output.manifest():
                return False
            output.begin()
            self.build(reporter)
            self.lease.check()
            output.commit(self.decided_by)
            self.checkpoints.folder.delete_all()
        return True
