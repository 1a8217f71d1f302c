"""A finished model whose `start_from` has gone before its root took a copy, which the first release never did."""

from typing import Any

from baguan.storage.errors import BaguanError
from baguan.storage.outputs import Output
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.exported import FinishedModel
from baguan.tasks.model.files import Description
from baguan.tasks.model.routes import Pruning
from baguan.tasks.training.ancestor_copies import AncestorCopies
from baguan.tasks.training.lineage import place_of


def _setting(section: Any, key: str) -> Any:
    for part in key.split("."):
        section = (section or {}).get(part)
    return section


def _made_with_these_settings(recorded: dict[str, Any], pipeline: Pipeline) -> bool:
    config = pipeline.config
    current = config.model_dump(mode="json") | {
        "variables": [channel.name for channel in config.channels()],
        "statics": [channel.name for channel in config.static_channels()],
        "start_from": place_of(str(config.start_from)),
    }
    recorded = recorded | {"start_from": place_of(str(recorded.get("start_from")))}
    return all(_setting(current, key) == value for key, value in recorded.items())


def orphaned_model(pipeline: Pipeline) -> FinishedModel | None:
    """None unless the ancestor is lost. No fingerprint can then be worked out, so the config's records find it."""
    config, uses = pipeline.config, pipeline.uses
    try:
        if config.start_from:
            AncestorCopies(pipeline.root).find(config.start_from)
        return None
    except BaguanError:
        notes = {place: uses.note(place) for place in uses.places() if place.startswith(f"{Stage.ROLLOUT}/")}
    own = sorted(
        (note["at"], place)
        for place, note in notes.items()
        if note and "settings" in note and _made_with_these_settings(note["settings"], pipeline)
    )
    outputs = (Output(pipeline.root / place, place) for _, place in own)
    files = {Description.of(output).architecture.lead_hours: output for output in outputs if output.manifest()}
    if sorted(files) != config.leads:
        return None
    return FinishedModel(files, pipeline.recipe.pruning if len(files) > 1 else Pruning())
