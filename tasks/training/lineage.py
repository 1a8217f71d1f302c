"""The finished model that a run starts from, and what it and its own ancestors were made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.outputs import Output
from baguan.storage.periods import Period
from baguan.tasks.experiment import Experiment
from baguan.tasks.forecast.exported import is_exported, open_exported
from baguan.tasks.forecast.model_files import DESCRIPTION, WEIGHTS, Description, Stored
from baguan.tasks.jobs import OutputJob

_TRAINED_ON = ("train", "synthetic", "superres")


def _folder_of(location: str) -> Folder:
    return Folder(location.removesuffix(WEIGHTS).removesuffix(DESCRIPTION).rstrip("/"))


def place_of(location: str) -> str:
    """Of a model, under whichever root it is in."""
    return "/".join(_folder_of(location).url.split("/")[-2:])


@dataclass(frozen=True)
class Ancestor:
    output: Stored
    about: Description

    @classmethod
    def at(cls, location: str) -> "Ancestor":
        """`location` is an exported model, a model's folder, or one of the two files in that."""
        if is_exported(location):
            model = open_exported(location)
            return cls(model.main, model.about)
        folder = _folder_of(location)
        folder.require_reachable()
        output = Output(folder, "start_from")
        if (folder.is_local and not folder.fs.isdir(folder.url)) or WEIGHTS not in (
            output.manifest() or {"files": {}}
        )["files"]:
            raise BaguanError(
                f"`start_from`: {location} is no finished model. Give the `forecaster` path that a run prints, "
                "with the other files of its folder beside it."
            )
        about = Description.of(output)
        if "network" not in about.stored or about.architecture.role != "forecast" or about.architecture.interleaves:
            raise BaguanError(
                f"`start_from`: {location} is not a forecaster. Give the `forecaster` path that a run prints."
            )
        return cls(output, about)

    def require_fit(self, recipe: str, experiment: Experiment) -> None:
        about, statics = self.about, [channel.name for channel in experiment.statics]
        lacking = {channel.name for channel in about.channels} - {channel.name for channel in experiment.channels}
        for wrong, problem in (
            (
                about.architecture.recipe != recipe,
                f"is of the recipe {about.architecture.recipe}. Set `recipe` to that",
            ),
            (about.grid != experiment.grid, f"is on another grid ({about.grid}) than this run ({experiment.grid})"),
            (about.statics != statics, f"has the statics [{', '.join(about.statics)}]. Set `statics` to those"),
            (lacking, f"has {', '.join(sorted(lacking))}. Variables can be added, but not dropped"),
        ):
            if wrong:
                raise BaguanError(f"The model of `start_from` {problem}.")

    def dates(self, *kinds: str) -> Period:
        """Of these periods, in it and in every model that it came from."""
        generations = [self.about.stored["periods"], *self.about.stored.get("ancestors", [])]
        texts = [periods.get(kind, "") for periods in generations for kind in kinds]
        return Period.parse(part for text in texts if text for part in text.split(", "))

    def require_unseen(self, name: str, period: Period) -> None:
        if shared := period & self.dates(*_TRAINED_ON):
            raise BaguanError(
                f"The model of `start_from`, or one that it came from, was trained on {shared}, which would "
                f"flatter the scores. Move `periods.{name}`."
            )

    def made_with(self, task: str) -> tuple[str, Output] | None:
        """The place and output of a statistics or super-resolution task behind it, if that is at hand."""
        if (place := self.about.stored.get("made_with", {}).get(task)) is None or not isinstance(
            self.output, Output
        ):
            return None
        root = Folder(self.output.folder.url.rsplit("/", 2)[0])
        output = Output(Folder(place) if "://" in place or place.startswith("/") else root / place, task)
        return (place_of(place), output) if output.manifest() else None


def lineage_of(jobs: Sequence[OutputJob], ancestor: Ancestor | None) -> dict[str, Any]:
    """For a model's description. Outputs under its own root are named from there, so that the root can move."""
    places = {job.name: job.output.folder.url.removeprefix(f"{job.root.url}/") for job in jobs}
    earlier = ancestor.about.stored if ancestor else None
    return {
        "made_with": places,
        "ancestors": [earlier["periods"], *earlier.get("ancestors", [])] if earlier else [],
    }
