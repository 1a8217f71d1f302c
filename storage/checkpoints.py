"""Training checkpoints: tensors and JSON in safetensors files, named by step and digest."""

import itertools
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch

from baguan.storage.errors import require_format
from baguan.storage.fingerprint import canonical_json, digest_bytes
from baguan.storage.folder import Folder

FORMAT_VERSION = 1
_KEPT = 2
_NOTES = "notes.json"

Tensors = dict[str, torch.Tensor]


def pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: value.detach().cpu().contiguous() for name, value in tensors.items()})


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def under_prefix(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in tensors.items() if name.startswith(start)}


def _is_intact(name: str, data: bytes) -> bool:
    return name.endswith(f"-{digest_bytes(data)}.safetensors")


@dataclass(frozen=True)
class Checkpoints:
    """A checkpoint has a part from each rank, named `step-STEP-TOKEN-RANKofRANKS-DIGEST.safetensors`."""

    folder: Folder

    def _complete(self) -> list[list[str]]:
        """The names of the parts of each checkpoint that has them all, oldest first."""
        groups = (list(names) for _, names in itertools.groupby(self.folder.names(), lambda n: n.split("-")[:3]))
        return [names for names in groups if f"of{len(names)}-" in names[0]]

    def step(self) -> int | None:
        """Of the newest."""
        complete = self._complete()
        return int(complete[-1][0].split("-")[1]) if complete else None

    def drop_damaged(self) -> list[str]:
        damaged = [name for name in self.folder.names() if not _is_intact(name, self.folder.read(name))]
        for name in damaged:
            self.folder.delete(name)
        return damaged

    def save_part(
        self, step: int, token: str, rank: int, ranks: int, tensors: Tensors, notes: dict[str, Any]
    ) -> None:
        """`token` is common to the parts, and keeps them apart from those of an earlier try at this step."""
        text = canonical_json({"format": FORMAT_VERSION, **notes})
        data = pack({**tensors, _NOTES: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})
        self.folder.write(f"step-{step:09}-{token}-{rank}of{ranks}-{digest_bytes(data)}.safetensors", data)

    def prune(self) -> None:
        """Call it only when no part is being written."""
        kept = {name for names in self._complete()[-_KEPT:] for name in names}
        for name in set(self.folder.names()) - kept:
            self.folder.delete(name)

    def save(self, step: int, tensors: Tensors, notes: dict[str, Any]) -> None:
        self.save_part(step, uuid.uuid4().hex[:8], 0, 1, tensors, notes)
        self.prune()

    def newest_intact(self, warn: Callable[[str], None]) -> list[str]:
        """The names of its parts, if there is one. Damaged ones are dropped."""
        self.folder.sweep()
        for names in reversed(self._complete()):
            if not (damaged := [name for name in names if not _is_intact(name, self.folder.read(name))]):
                return names
            warn(f"The checkpoint {damaged[0]} is damaged; going back to an earlier state.")
            self.folder.delete(damaged[0])
        return []

    def load(self, names: list[str]) -> tuple[Tensors, dict[str, Any]]:
        """The tensors of all parts, and the notes."""
        tensors: Tensors = {}
        for name in names:
            tensors |= safetensors.torch.load(self.folder.read(name))
        notes = json.loads(tensors.pop(_NOTES).numpy().tobytes())
        require_format(notes["format"], FORMAT_VERSION, self.folder.locate(names[0]))
        return tensors, notes

    def latest(self, warn: Callable[[str], None]) -> tuple[Tensors, dict[str, Any]] | None:
        return self.load(names) if (names := self.newest_intact(warn)) else None
