"""`baguan models`: a root's forecasters, and what sets each apart."""

import json
from typing import Any

from baguan.storage.fingerprint import fingerprint
from baguan.storage.outputs import Output
from baguan.storage.usage import Uses
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.promotion import Promotions
from baguan.tasks.graph.models import StoredModel, finished_outputs, own_model, stored_models
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.model.exported import open_exported, read_entry
from baguan.tasks.model.files import WEIGHTS
from baguan.tasks.observations.spreadsheets import read_csv_bytes
from baguan.tasks.training.lineage import place_of
from baguan.tasks.verify.scorecard import SCORES

_LEADS = (6, 24, 72, 120, 240)


def headline_scores(table: bytes) -> dict[str, Any]:
    """The forecaster's RMSE over the whole grid, by variable and lead in hours, from a `scores.csv`."""
    scores = read_csv_bytes(table).query("model == 'forecaster' and metric == 'rmse' and region == 'all'")
    shown = scores[scores.lead_hours.isin(_LEADS)].groupby("variable", sort=False)
    return {
        "period": scores.period.iloc[0],
        "boundary": scores.boundary.iloc[0],
        "units": {name: own.units.iloc[0] for name, own in shown},
        "rmse": {name: dict(zip(own.lead_hours.tolist(), own.value.tolist(), strict=True)) for name, own in shown},
    }


def _settings(stored: StoredModel, notes: dict[str, Any], earlier: dict[str, Output]) -> dict[str, Any]:
    """As far as they are on record, of all the trainings behind a model."""

    def noted(output: Any) -> dict[str, Any]:
        return notes.get(place_of(output.folder.url), {}).get("settings", {})

    settings: dict[str, Any] = {}
    for name, one in stored.model.downscalers.items():
        own = {key: value for key, value in noted(one).items() if key.startswith("superres.")}
        settings |= {
            key if settings.get(key, value) == value else f"{key} of {name}": value for key, value in own.items()
        }
    output: Output | None = stored.output
    for _ in Stage:
        if output and (manifest := output.manifest()):
            settings = noted(output) | {f"{output.task} redone": manifest["inputs"].get("revision")} | settings
            output = earlier.get(f"{output.task} {manifest['inputs']['starting weights']}")
    settings |= {f"baguan.{key}": value for key, value in vars(stored.model.pruning).items()}
    return {
        key.replace(".files.", " "): fingerprint(value)[:8] if ".files." in key else value
        for key, value in settings.items()
    }


def list_models(pipeline: Pipeline) -> list[dict[str, Any]]:
    """Oldest first. `differences` are the settings in which the root's models are not all alike."""
    root, everyone, models = pipeline.root, Uses.everyone(pipeline.root), stored_models(pipeline.root)
    if (own := own_model(pipeline)) and isinstance(own.main, Output):
        models.setdefault(own.id, StoredModel(own, own.main))
    users = {uses.owner(): {place: uses.note(place) or {} for place in uses.places()} for uses in everyone}
    notes = {place: note for noted in users.values() for place, note in noted.items() if "settings" in note}
    earlier = {
        f"{later} {output.digest(WEIGHTS)}": output
        for stage, later in ((Stage.PRETRAIN, Stage.FINETUNE), (Stage.FINETUNE, Stage.ROLLOUT))
        for output, _ in finished_outputs(root, stage)
    }
    settings = {name: _settings(stored, notes, earlier) for name, stored in models.items()}
    keys = sorted({key for one in settings.values() for key in one})
    differing = [key for key in keys if len({json.dumps(one.get(key)) for one in settings.values()}) > 1]
    promotions = Promotions(root, pipeline.project.name)
    history, rows = promotions.history(), []
    for name in dict.fromkeys([*models, *history]):
        row: dict[str, Any] = {
            "id": name,
            "current": bool(own and own.id == name),
            "promoted": [name] == history[-1:],
        }
        if stored := models.get(name):
            place, folder = place_of(stored.output.folder.url), stored.output.folder
            row |= {
                "path": folder.locate(WEIGHTS),
                "configs": [user for user, used in users.items() if place in used],
            }
            row |= {
                "date": stored.output.finished_at(),
                "differences": {key: settings[name].get(key) for key in differing},
            }
            row["members"] = ensemble.pruning.members if (ensemble := stored.model.ensemble_model) else 0
            table = stored.scorecard and stored.scorecard.read(SCORES)
        else:  # Only its promoted copy is left.
            row |= {"path": (path := promotions.location(name)), "configs": [open_exported(path).notes["name"]]}
            row |= {"date": root.fs.modified(path), "differences": {}, "members": 0}
            table = read_entry(path, SCORES)
        rows.append(row | {"date": row["date"].isoformat(), "scores": headline_scores(table) if table else None})
    return sorted(rows, key=lambda row: row["date"])
