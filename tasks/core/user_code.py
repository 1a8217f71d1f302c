"""A class or function of the user's own, named by its import path and known by its source."""

import importlib
import importlib.util
import modulefinder
import re
import sys
import tempfile
import threading
from functools import cache, reduce
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import field_validator

from baguan.storage.errors import BaguanError
from baguan.storage.fingerprint import digest_bytes, fingerprint
from baguan.tasks.core.settings import Settings

# Ranks get the config, and so the source, through a variable of the environment.
_MOST_BYTES = 50_000
_importing = threading.Lock()
# They last as long as the process, so that a traceback can show their lines.
_folders: list[tempfile.TemporaryDirectory[str]] = []


class UserCode(Settings):
    """`files` holds the source of a module beside the config, and of its neighbours that it imports. It runs from
    that copy, so editing the files changes neither a running job nor a finished model. Of an installed package,
    only the digest `installed` is kept."""

    path: str
    files: dict[str, str] = {}  # noqa: RUF012
    installed: str = ""

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(r"(\w+/)*\w+\.py", name) for name in files):
            raise ValueError("must be Python modules")
        return files

    @classmethod
    def read(cls, path: str, folder: Path) -> "UserCode":
        """`path` is `module:name`. The module is looked for in `folder`, then among the installed ones."""
        if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", path := path.replace(".py:", ":")):
            raise BaguanError(f"'{path}' is no import path. Write MODULE:NAME, such as unet:UNet for unet.py.")
        finder, module = modulefinder.ModuleFinder([str(folder)]), path.partition(":")[0]
        try:
            finder.import_hook(module)
        except SyntaxError as error:
            raise BaguanError(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        except ImportError:
            return cls(path=path, installed=_installed_digest(module, folder))
        found = (Path(name) for one in finder.modules.values() if (name := getattr(one, "__file__", None)))
        files = {
            file.relative_to(folder).as_posix(): importlib.util.decode_source(file.read_bytes()) for file in found
        }
        if sum(map(len, files.values())) > _MOST_BYTES:
            raise BaguanError(
                f"The source of {path} is over 50 kB. Move it elsewhere, and install it as a package."
            )
        return cls(path=path, files=dict(sorted(files.items())))

    @property
    def digest(self) -> str:
        return fingerprint(self.model_dump())

    def __hash__(self) -> int:
        return hash(self.digest)

    def load(self) -> Any:
        """Runs it. Whoever calls this has made sure that the user allows it."""
        module, _, name = self.path.partition(":")
        if not self.files and _installed_digest(module) != self.installed:
            raise BaguanError(f"This model was trained with another version of {self.path}. Install that one.")
        try:
            return reduce(getattr, name.split("."), _imported(module, tuple(self.files.items())))
        except AttributeError as error:
            if error.name not in name.split("."):
                raise
            raise BaguanError(f"The module {module} has no '{name}'. Correct {self.path}.") from None


def _installed_digest(module: str, folder: Path | None = None) -> str:
    """Of all source files of its top-level package, which is not imported for it."""
    if not (spec := importlib.util.find_spec(top := module.partition(".")[0])):
        raise BaguanError(
            f"There is no module {module}{f' in {folder}, and none' * bool(folder)} installed. Add {top}."
        )
    files = [file for place in spec.submodule_search_locations or () for file in sorted(Path(place).rglob("*.py"))]
    return fingerprint([digest_bytes(file.read_bytes()) for file in files or [Path(str(spec.origin))]])


@cache
def _imported(module: str, files: tuple[tuple[str, str], ...]) -> Any:
    """Modules of the same names that are loaded, perhaps from before an edit, are neither used nor replaced."""
    tops = {PurePosixPath(name).parts[0].removesuffix(".py") for name, _ in files}

    def taken_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    with _importing:
        _folders.append(folder := tempfile.TemporaryDirectory(prefix="baguan-code-"))
        for name, text in files:
            (file := Path(folder.name, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
        before = taken_out()
        sys.path.insert(0, folder.name)
        try:
            return importlib.import_module(module)
        finally:
            sys.path.remove(folder.name)
            taken_out()
            sys.modules.update(before)
