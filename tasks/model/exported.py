"""A forecaster with all of its models, and the one file in which it is handed over: a plain zip."""

import contextlib
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from baguan.storage.errors import BaguanError, require_format
from baguan.storage.fingerprint import digest_bytes, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.variables import CATALOGUE, Variable
from baguan.tasks.core.settings import Runtime
from baguan.tasks.model.files import DESCRIPTION, WEIGHTS, Description, Stored
from baguan.tasks.model.routes import Ensemble, Pruning, load_ensemble

FORMAT_VERSION = 1
_CONTENTS = "baguan.json"
# We store without compression. Packing it again gains little, except on masks.
_MOST_UNPACKED_RATIO = 20


@dataclass(frozen=True)
class FinishedModel:
    """`files` are by lead. `notes` say where it came from, and where its forecasts usually start.
    `downscalers` are its super-resolution models, by channel, and `ensemble_model` its fine-tuning with noise. The
    `calibration` is of its sites."""

    files: Mapping[int, Stored]
    pruning: Pruning
    notes: dict[str, Any] = field(default_factory=dict)
    downscalers: Mapping[str, Stored] = field(default_factory=dict)
    ensemble_model: "FinishedModel | None" = None
    calibration: Stored | None = None

    @cached_property
    def id(self) -> str:
        return fingerprint([{lead: one.digest(WEIGHTS) for lead, one in self.files.items()}, vars(self.pruning)])

    @property
    def main(self) -> Stored:
        return self.files.get(6) or self.files[min(self.files)]

    @cached_property
    def about(self) -> Description:
        return Description.of(self.main)

    def ensemble(self, runtime: Runtime) -> Ensemble:
        return load_ensemble(self.files, self.pruning, runtime)

    def catalogue(self) -> dict[str, Variable]:
        """With the variables that its config declared."""
        return {channel.variable.name: channel.variable for channel in self.about.channels} | CATALOGUE

    def export(self, path: Path, extras: Mapping[str, bytes]) -> None:
        """Models carry no path of the machine that made them. The same model gives the same bytes."""
        with zipfile.ZipFile(path, "w") as archive:
            models = {lead: _add_model(archive, f"{lead}h", one) for lead, one in self.files.items()}
            contents = {"format": FORMAT_VERSION, "id": self.id, "models": models, "pruning": vars(self.pruning)}
            contents["superres"] = {
                name: _add_model(archive, f"superres/{name}", one) for name, one in self.downscalers.items()
            }
            if own := self.ensemble_model:
                contents["ensemble"] = {
                    "members": own.pruning.members,
                    "files": _add_model(archive, "ensemble", own.main),
                }
            calibrations = {"forecaster": self.calibration, "ensemble": own and own.calibration}
            if added := {
                name: _add_files(archive, f"calibration/{name}", one) for name, one in calibrations.items() if one
            }:
                contents["calibration"] = added
            for name, data in {_CONTENTS: json.dumps(contents | self.notes, indent=1).encode(), **extras}.items():
                _add(archive, name, data)


def _add_model(archive: zipfile.ZipFile, folder: str, model: Stored) -> dict[str, str]:
    """Returns the digests of its files."""
    description = {key: value for key, value in Description.of(model).stored.items() if key != "made_with"}
    files = {WEIGHTS: model.read(WEIGHTS), DESCRIPTION: json.dumps(description, indent=1).encode()}
    for name, data in files.items():
        _add(archive, f"{folder}/{name}", data)
    return {name: digest_bytes(data) for name, data in files.items()}


def _add_files(archive: zipfile.ZipFile, folder: str, stored: Stored) -> dict[str, str]:
    for name in (WEIGHTS, DESCRIPTION):
        _add(archive, f"{folder}/{name}", stored.read(name))
    return {name: digest_bytes(stored.read(name)) for name in (WEIGHTS, DESCRIPTION)}


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    archive.writestr(entry, data)


@contextlib.contextmanager
def _opened(location: str) -> Iterator[zipfile.ZipFile]:
    try:
        fs = Folder(location).fs
        with fs.open(location) as file, zipfile.ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNPACKED_RATIO * fs.size(location):
                raise ValueError(f"it unpacks to over {_MOST_UNPACKED_RATIO} times its size")
            yield archive
    except FileNotFoundError:
        raise BaguanError(f"There is no model at {location}. `baguan export` writes one.") from None
    except (OSError, KeyError, ValueError, TypeError, AttributeError, zlib.error, zipfile.BadZipFile) as error:
        raise BaguanError(
            f"{location} is damaged, or is no exported model ({error}). `baguan export` writes one."
        ) from None


def read_entry(location: str, name: str) -> bytes | None:
    with _opened(location) as archive:
        return archive.read(name) if name in archive.namelist() else None


@dataclass(frozen=True)
class _Member:
    location: str
    folder: str
    digests: dict[str, str]

    def read(self, name: str) -> bytes:
        with _opened(self.location) as archive:
            if digest_bytes(data := archive.read(f"{self.folder}/{name}")) != self.digests[name]:
                raise ValueError(f"its {name} has changed")
        return data

    def digest(self, *names: str) -> str:
        """As the model's folder gives it."""
        return fingerprint({name: self.digests[name] for name in names or self.digests})


def is_exported(location: str) -> bool:
    with contextlib.suppress(BaguanError), _opened(location) as archive:
        return _CONTENTS in archive.namelist()
    return False


def open_exported(location: str) -> FinishedModel:
    with _opened(location) as archive:
        contents = json.loads(archive.read(_CONTENTS))
        require_format(contents.pop("format"), FORMAT_VERSION, location)
        files = {
            int(lead): _Member(location, f"{lead}h", digests) for lead, digests in contents.pop("models").items()
        }
        downscalers = {
            name: _Member(location, f"superres/{name}", digests)
            for name, digests in contents.pop("superres", {}).items()
        }
        calibrations = {
            name: _Member(location, f"calibration/{name}", digests)
            for name, digests in contents.pop("calibration", {}).items()
        }
        if ensemble := contents.pop("ensemble", None):
            ensemble = FinishedModel(
                {6: _Member(location, "ensemble", ensemble["files"])},
                Pruning(ensemble["members"]),
                calibration=calibrations.get("ensemble"),
            )
        model = FinishedModel(
            files,
            Pruning(**contents.pop("pruning")),
            contents,
            downscalers,
            ensemble,
            calibrations.get("forecaster"),
        )
        if contents.pop("id") != model.id:
            raise ValueError("its contents have changed")
    return model
