"""Which project a config file is, among those that use a root.

A project keeps its name, its operations and its outputs when its file is renamed or moved, and two files are never
one project just because they are called alike. The record of each lies with the list of what it has used.
"""

import itertools
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from baguan.storage.errors import require_format
from baguan.storage.fingerprint import fingerprint
from baguan.storage.folder import Folder

FORMAT_VERSION = 1
RECORD = "config.json"


@dataclass(frozen=True)
class Project:
    # "NAME (FILE)" as they were at first. It never changes.
    config: str
    name: str
    # Where its config has been, the present place last. Each is relative to a local root, or is a preset's name.
    files: list[str]
    # Whether the config states its name.
    named: bool
    # A fingerprint of the file's settings without their paths, by which a moved file is known.
    content: str | None = None
    # The projects whose file had gone when this one appeared, and which it may therefore be.
    may_be: list[str] = field(default_factory=list)
    # For each stage that `--redo` has made again, what sets its new outputs apart from the old.
    revisions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any], where: str) -> "Project":
        require_format(stored.pop("format"), FORMAT_VERSION, where)
        name, _, file = stored["config"].removesuffix(")").rpartition(" (")
        if name.count("(") > name.count(")") or file.count(")") > file.count("("):  # A bracket in the file's path.
            name, _, file = stored["config"].removesuffix(")").partition(" (")
        return cls(**{"name": name, "files": [file], "named": name != Path(file).stem} | stored)

    @property
    def file(self) -> str:
        return self.files[-1]

    @property
    def first_name(self) -> str:
        return self.config.removesuffix(f" ({self.files[0]})")

    def folder(self, root: Folder) -> Folder:
        return root / "uses" / fingerprint(self.config)

    def has_gone(self, root: Folder) -> bool:
        is_preset = Path(self.file).name == self.file and not Path(self.file).suffix
        return not is_preset and not Path(os.path.normpath(Path(root.url) / self.file)).is_file()

    def register(self, root: Folder) -> None:
        if self.folder(root).read_json(RECORD) != (record := {"format": FORMAT_VERSION, **asdict(self)}):
            self.folder(root).write_json(RECORD, record)


def projects_of(root: Folder) -> list[Project]:
    folders = (root / "uses" / name for name in (root / "uses").names())
    return [Project.from_json(stored, one.url) for one in folders if (stored := one.read_json(RECORD))]


def from_root(root: Folder, path: str) -> str:
    """A path that stays the same when it is moved together with a local root."""
    return os.path.relpath(path, root.url) if root.is_local and Path(path).is_absolute() else path


def find_project(root: Folder, path: str, name: str | None, content: str, operators: dict[str, str]) -> Project:
    """Of the config at `path`, which may state a `name`. Nothing is written.

    `operators` holds, for each name that has a promoted model, the file that promoted it.
    """
    known, file, stem = projects_of(root), from_root(root, path), Path(path).stem
    gone = [project for project in known if project.has_gone(root)]
    if name:
        found = [one for one in known if one.name == name and one.file == file]
        found = found or [one for one in gone if one.name == name]
    else:
        found = [one for one in known if one.file == file and (not one.named or one.name == stem)]
        found = found or [one for one in gone if one.content == content and not one.named]
        found = found or [one for one in gone if one.content is None and one.name == stem]
    found.sort(key=lambda one: (operators.get(one.name) not in one.files, Path(one.file).stem != stem))
    taken = {project.name for project in known} | operators.keys()
    free = next(
        one for one in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))) if one not in taken
    )
    if not found:
        return Project(
            f"{name or free} ({file})", name or free, [file], bool(name), content, [p.config for p in gone]
        )
    project = found[0]
    namesakes = [one for one in known if one.name == project.name and (one is project or one not in gone)]
    holder = min(namesakes, key=lambda one: (operators.get(one.name) not in one.files, not one.named, one.config))
    return replace(
        project,
        name=name or (project.name if holder is project else free),
        files=project.files if project.file == file else [*project.files, file],
        named=bool(name),
        content=content,
    )
