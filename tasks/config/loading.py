"""From a YAML file or a preset's name, with `--set` changes, to a checked configuration."""

import copy
import difflib
import json
import types
import typing
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from baguan.storage.errors import BaguanError
from baguan.storage.variables import PAPER_LEVELS, Channel, parse_channels
from baguan.tasks.config.schema import Config, merged
from baguan.tasks.config.yaml_text import parse_yaml
from baguan.tasks.core.settings import Runtime, as_list
from baguan.tasks.core.user_code import UserCode
from baguan.tasks.superres.settings import SuperresSettings

_PRESETS = Path(str(resources.files("baguan.deployments") / "presets"))
_BASE = "small"
Section = TypeVar("Section", bound=BaseModel)
# Under this key a preset has the values that it changes for the Baguan recipe.
_FOR_BAGUAN = "for_baguan"
_LITERAL = ("root", "scratch", "name", "start_from")
_ROLES = ("coarse", "fine", "initial")


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def _locate(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if name.lower() in preset_names():
        return _PRESETS / f"{name.lower()}.yaml"
    raise BaguanError(f"'{name}' is neither a file nor a preset ({', '.join(preset_names())}).")


def normalised(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With relative paths starting at `folder`, and the kinds of source in lower case."""

    def absolute(path: Any) -> Any:
        if path is None or isinstance(path, dict | list) or "://" in str(path):
            return path
        return str((folder / Path(str(path)).expanduser()).resolve())

    def walked(section: Any, key: str = "") -> Any:
        if isinstance(section, dict):
            return {name: walked(value, name) for name, value in section.items()}
        if key in ("paths", "cyclones"):
            return [absolute(path) for path in as_list(section)]
        return (
            absolute(section)
            if key in ("url", "locations", "path", "sites", "start_from")
            else str(section).lower()
            if key == "source"
            else section
        )

    def with_code(section: Any, key: str = "") -> Any:
        if isinstance(section, dict):
            return {name: value if name == "options" else with_code(value, name) for name, value in section.items()}
        return UserCode.read(section, folder) if key in ("custom", "loss") and isinstance(section, str) else section

    settings = settings | {key: with_code(settings[key]) for key in ("forecaster", "studies") if key in settings}
    settings = settings | {
        key: absolute(settings[key]) for key in ("root", "scratch", "start_from") if key in settings
    }
    return {
        key: walked(value)
        if key in (*_ROLES, "evaluate", "calibration", "boundary", "operations", "studies")
        else value
        for key, value in settings.items()
    }


def _layers(path: Path, descendants: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The settings of the files that it extends, and then its own."""
    if path in descendants:
        raise BaguanError(f"{path} extends itself.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise BaguanError(f"{path} must hold keys and values, such as `root: work`.")
    is_preset = path.parent == _PRESETS
    parent = settings.pop("extends", None) or (None if is_preset and path.stem == _BASE else _BASE)
    inherited = _layers(_locate(str(parent), path.parent), (*descendants, path)) if parent else []
    return [*inherited, normalised(settings, Path.cwd() if is_preset else path.parent)]


def assignments_of(changes: Mapping[str, Any]) -> list[str]:
    """As `--set` takes them."""
    texts = {key: json.dumps(value, default=str, ensure_ascii=False) for key, value in changes.items()}
    return [f"{key}={value if key in _LITERAL and value else texts[key]}" for key, value in changes.items()]


def _change(assignment: str) -> dict[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise BaguanError(f"`--set {assignment}` must have the form KEY=VALUE, such as superres.steps=100.")
    key = key.strip().lower()
    # A path or a cron expression is taken as it is, whatever YAML would make of its characters.
    literal = (key in _LITERAL and not (key in ("scratch", "start_from") and text in ("", "null"))) or (
        key == "refresh.schedule" and text.startswith("*")
    )
    change: Any = text if literal else parse_yaml(text, f"`--set {assignment}`", key)
    for part in reversed(key.split(".")):
        change = {part: change}
    return normalised(change, Path.cwd())


def load_config(name: str, assignments: Sequence[str] = (), variant: Sequence[dict[str, Any]] = ()) -> Config:
    """Relative paths start at the file that holds them; in presets and `--set`, at the current folder.

    A study's `variant` is applied last.
    """
    path = _locate(name, Path.cwd())
    changes = list(map(_change, assignments))
    layers = [*_layers(path), *copy.deepcopy([*changes, *variant])]
    settings = dict[str, Any](name=path.stem)
    recipe = str(next((layer["recipe"] for layer in reversed(layers) if "recipe" in layer), "baguanhr")).lower()
    for layer in layers:
        own = layer.pop(_FOR_BAGUAN, {})
        settings = merged(merged(settings, layer), own if recipe == "baguan" and isinstance(own, dict) else {})
    settings["recipe"] = recipe
    settings["name"] = str(settings["name"])
    try:
        config = Config(**settings)
    except ValidationError as error:
        raise _explained(error, Config, name, changes=changes) from None
    if (custom := config.forecaster.network.custom) and (trusted := config.runtime.trust_code) is not True:
        runtime = config.runtime.model_copy(update={"trust_code": [*(trusted or ()), custom.digest]})
        config = config.model_copy(update={"runtime": runtime})
    file = path.stem if path.parent == _PRESETS else str(path)
    config.loaded_from(file, parse_yaml(path.read_bytes(), file), any("name" in layer for layer in layers))
    _check(config, name)
    return config


def _check(config: Config, name: str) -> None:
    channels = config.channels()
    config.static_channels()
    if "://" in config.root and not config.root.startswith("s3://"):
        raise BaguanError(f"`root` must be a folder or an s3:// URL, not {config.root}.")
    if not (config.coarse or config.fine):
        raise BaguanError(f"{name} has no source. Add `fine: {{source: files, paths: [FOLDER]}}`.")
    if not any(config.periods.model_dump().values()):
        raise BaguanError(f"{name} has no period. Add `periods: {{train: 2020/2022}}`.")
    if config.operations.lead_hours % config.leads[0]:
        raise BaguanError(f"`operations.lead_hours` must be a multiple of {config.leads[0]}.")
    _check_evaluation(config)
    if config.ensemble.members and (config.recipe == "baguan" or config.forecaster.network.custom):
        raise BaguanError("`ensemble` needs BaguanHR's own network, whose layer norms take its noise. Drop it.")
    if config.ensemble.members and config.ensemble.batch % config.forecaster.partitions:
        raise BaguanError("`ensemble.batch` must be a multiple of `forecaster.partitions`.")
    if config.recipe == "baguan":
        _check_baguan(config)
    for key in config.superres.overrides:
        matching = [channel for channel in channels if key in (channel.name, channel.variable.name)]
        if not matching:
            hint = suggestion(key, [channel.name for channel in channels])
            raise BaguanError(f"`superres.overrides.{key}` is not among `variables`.{hint}")
        try:
            network = config.superres.of(matching[0]).network
        except ValidationError as error:
            raise _explained(error, SuperresSettings, name, f"superres.overrides.{key}.") from None
        if config.superres.trunk_steps and network != config.superres.network:
            raise BaguanError(f"`superres.overrides.{key}` cannot change `network`, which is the shared trunk's.")
    if not (config.superres.trunk_steps or all(config.superres.of(channel).steps for channel in channels)):
        raise BaguanError("`superres.steps` may be 0 only with `superres.trunk_steps`. Raise either.")


def _check_baguan(config: Config) -> None:
    settings = config.baguan
    if not config.coarse:
        raise BaguanError("`recipe: baguan` trains on the `coarse` source. Add one, or rename `fine` to `coarse`.")
    if config.forecaster.network.custom:
        raise BaguanError(
            "`forecaster.network.custom` needs `recipe: baguanhr`, since Baguan masks its own tokens."
        )
    if config.forecaster.history > 1:
        raise BaguanError("The Baguan recipe takes one input time. Set `forecaster.history: 1`.")
    if config.leads[0] < config.step_hours:
        raise BaguanError(
            "A 1-hour model needs hourly archives. Set `step_hours: 1`, or drop 1 from `baguan.leads`."
        )
    if config.evaluate.max_lead_hours < config.leads[0]:
        raise BaguanError(f"No model reaches `evaluate.max_lead_hours`. Raise it to {config.leads[0]}.")
    if settings.uses_fine_source and not config.fine:
        raise BaguanError(
            "A regional or interleaved model needs a `fine` source. Add one, or drop it from `baguan.downstream`."
        )
    for name in settings.downstream:
        if config.boundary.width:
            raise BaguanError(f"The {name} model cannot be built on one with a `boundary`. Drop either.")
        if getattr(settings, name).batch % config.forecaster.partitions:
            raise BaguanError(f"`baguan.{name}.batch` must be a multiple of `forecaster.partitions`.")


def _check_evaluation(config: Config) -> None:
    """A variable that the run lacks is passed over, so a misspelt one must not pass for that."""

    def channel_of(key: str, name: str) -> Channel:
        try:
            (channel,) = parse_channels([name], PAPER_LEVELS, config.catalogue())
        except ValueError:
            raise BaguanError(f"`evaluate.{key}`: '{name}' needs a level, as in {name}_850.") from None
        except BaguanError as error:
            raise BaguanError(f"`evaluate.{key}`: {error}") from None
        return channel

    for name in config.evaluate.pictured:
        channel_of("pictured", name)
    for name, event in config.evaluate.extremes.items():
        variable = channel_of(f"extremes.{name}", event.variable).variable
        low, high = variable.plausible
        if not (event.percentile or low is None or high is None or low <= float(event.limit) <= high):
            raise BaguanError(
                f"`evaluate.extremes.{name}`: {event.limit:g} is no plausible {event.variable}. "
                f"Give it in {variable.units}."
            )


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean `{close[0]}`?" if close else f" Known here: {', '.join(known)}."


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        return [annotation] if issubclass(annotation, BaseModel) else []
    return [model for argument in typing.get_args(annotation) for model in _models_in(argument)]


def _keys_at(model: type[BaseModel], location: Sequence[str]) -> list[str]:
    models = [model]
    for part in location:
        if inner := [
            m
            for outer in models
            if part in outer.model_fields
            for m in _models_in(outer.model_fields[part].annotation)
        ]:
            models = inner
        elif len(models) > 1:  # The kind of a source.
            models = [m for m in models if part in typing.get_args(m.model_fields["source"].annotation)]
    return [key for model in models for key in model.model_fields]


def _touches(change: Any, location: Sequence[str]) -> bool:
    if not (location and isinstance(change, dict)):
        return True
    return any(
        str(key).lower() == location[0].lower() and _touches(one, location[1:]) for key, one in change.items()
    )


def _explained(
    error: ValidationError,
    model: type[BaseModel],
    name: str,
    prefix: str = "",
    changes: Sequence[dict[str, Any]] = (),
) -> BaguanError:
    """Each problem is listed under `name`, or under `--set` if one of the `changes` holds it."""
    places: dict[str, list[str]] = {}
    for problem in error.errors():
        location = [str(part) for part in problem["loc"]]
        shown = [
            part
            for i, part in enumerate(location)
            if not (i and location[i - 1] in (*_ROLES, "stations", "forecasts"))
        ]
        key = prefix + ".".join(shown)
        lines = places.setdefault("`--set`" if shown and any(_touches(one, shown) for one in changes) else name, [])
        if problem["type"] == "extra_forbidden":
            known = _keys_at(model, location[:-1]) + (["extends"] if len(location) == 1 and not prefix else [])
            lines.append(f"`{key}` is not a setting.{suggestion(location[-1], known)}")
        elif problem["type"] == "missing":
            lines.append(f"`{key}` is missing.")
        elif problem["type"] == "union_tag_not_found":
            lines.append(f"`{key}.source` is missing.")
        elif problem["type"] == "union_tag_invalid":
            kinds = problem["ctx"]["expected_tags"].replace("'", "").split(", ")
            tag = problem["ctx"]["tag"]
            lines.append(f"`{key}.source`: '{tag}' is no kind of source.{suggestion(tag, kinds)}")
        else:
            lines.append(f"`{key}`: " * bool(key) + f"{problem['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return BaguanError("\n".join("\n  ".join([f"In {place}:", *lines]) for place, lines in places.items()))


def default_runtime() -> Runtime:
    return Runtime(**_layers(_PRESETS / f"{_BASE}.yaml")[0]["runtime"])


def checked(model: type[Section], what: str, **settings: Any) -> Section:
    """Settings from the command line, refused in the words that a config's would be."""
    try:
        return model(**settings)
    except ValidationError as error:
        raise _explained(error, model, what) from None
