"""Where `--out` may point: anywhere but at what Baguan reads or keeps."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from baguan.storage.errors import BaguanError
from baguan.storage.outputs import MANIFEST
from baguan.tasks.config.schema import Config
from baguan.tasks.core.settings import as_list
from baguan.tasks.core.stages import Stage
from baguan.tasks.forecast.products import is_forecast
from baguan.tasks.ingest.raw import is_zarr
from baguan.tasks.ingest.user_files import matching, would_match
from baguan.tasks.training.lineage import INHERITED

_NAMING_FILES = ("paths", "cyclones", "url", "locations", "path", "sites", "start_from")
_KEPT_IN_A_ROOT = (*Stage, INHERITED, "archives", "operations", "scans", "uses", "runs", "leases")


def _named_files(section: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each local path or glob in some settings, after its key."""
    for key, value in section.items() if isinstance(section, dict) else ():
        if key in _NAMING_FILES and value and not isinstance(value, dict):
            yield from ((prefix + key, str(one)) for one in as_list(value) if "://" not in str(one))
        else:
            yield from _named_files(value, f"{prefix}{key}.")


def _replaces(out: Path, pattern: str) -> bool:
    return out.exists() and any(
        path.samefile(out) or path.is_relative_to(out.resolve()) for path in matching(pattern)
    )


def require_harmless(out: Path, config: Config | None, given: Mapping[str, Any] | None = None) -> None:
    """Raises if writing `out` would replace an input or become part of one, by whatever links either is reached.

    `given` has the command's own inputs by option, each as a path or as the settings of a source.
    """
    inputs = list(_named_files(config.model_dump(mode="json"))) if config else []
    for option, value in (given or {}).items():
        settings = value.model_dump(mode="json") if hasattr(value, "model_dump") else {"path": value}
        inputs += [(option, str(Path(pattern).absolute())) for _, pattern in _named_files(settings)]
    if config and Path(config.file).is_absolute():
        inputs.append(("CONFIG", config.file))
    if config and "://" not in config.root:
        inputs += [("root", f"{config.root}/{name}") for name in _KEPT_IN_A_ROOT]
    # A link is replaced where it lies, but its user means the file that it leads to.
    places = {out.absolute(), out.parent.resolve() / out.name, out.resolve()}
    # No source reads this folder, even under `paths: [.]`, unless it names it.
    forecasts = Path(config.root if config else "", "forecasts")
    for name, pattern in inputs:
        if config and out.resolve().is_relative_to(forecasts) and not Path(pattern).is_relative_to(forecasts):
            continue
        # One model's forecasts are made in order to be another's baseline.
        if name.startswith("evaluate.baselines.") and (not out.exists() or is_forecast(out)):
            continue
        if any(would_match(pattern, place) for place in places) or _replaces(out, pattern):
            raise BaguanError(
                f"`--out {out}` would overwrite or become part of an input: {pattern} of `{name}`. "
                "Choose an `--out` outside it."
            )
    for folder in out.parent.resolve().joinpath(out.name).parents:
        if is_zarr(folder) or ((folder / MANIFEST).exists() and folder.parent.name in list(Stage)):
            raise BaguanError(f"`--out {out}` lies inside the stored data at {folder}. Choose one outside it.")
