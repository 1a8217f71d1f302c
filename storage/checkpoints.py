"""Training checkpoints: tensors and JSON in one safetensors file, named by step and digest."""

import json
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
    folder: Folder

    def step(self) -> int | None:
        """Of the newest."""
        names = self.folder.names()
        return int(names[-1].split("-")[1]) if names else None

    def drop_damaged(self) -> list[str]:
        damaged = [name for name in self.folder.names() if not _is_intact(name, self.folder.read(name))]
        for name in damaged:
            self.folder.delete(name)
        return damaged

    def save(self, step: int, tensors: Tensors, notes: dict[str, Any]) -> None:
        text = canonical_json({"format": FORMAT_VERSION, **notes})
        data = pack({**tensors, _NOTES: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)})
        self.folder.write(f"step-{step:09}-{digest_bytes(data)}.safetensors", data)
        for name in self.folder.names()[:-_KEPT]:
            self.folder.delete(name)

    def latest(self, warn: Callable[[str], None]) -> tuple[Tensors, dict[str, Any]] | None:
        """The newest intact checkpoint. Damaged ones are dropped."""
        self.folder.sweep()
        for name in reversed(self.folder.names()):
            data = self.folder.read(name)
            if _is_intact(name, data):
                tensors = safetensors.torch.load(data)
                notes = json.loads(tensors.pop(_NOTES).numpy().tobytes())
                require_format(notes["format"], FORMAT_VERSION, self.folder.locate(name))
                return tensors, notes
            warn(f"The checkpoint {name} is damaged; going back to an earlier state.")
            self.folder.delete(name)
        return None
