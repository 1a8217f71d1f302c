"""A node's local copy of whole states. The archive stays the truth: each copy is checked against its ledger."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from baguan.storage.fingerprint import digest_field, fingerprint
from baguan.storage.folder import Folder
from baguan.storage.threads import in_parallel

_SEAL_BYTES = 16


def _seal(sources: Sequence[str], values: Sequence[str]) -> bytes:
    return fingerprint([sources, values]).encode()


class SsdTier:
    """A state is one uncompressed file, named after the digests of the archived fields that it is made from, so a
    stale one is never found. It ends in a seal of those and of its own values, which may be means of them. Only the
    states that were `reserve`d are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hits = self.misses = 0
        self._reserved: set[str] = set()

    def reserve(self, states: Sequence[Sequence[str]]) -> None:
        self._reserved = set(map(fingerprint, states))

    def evict(self, state_bytes: int, budget_bytes: float) -> None:
        """Make room for what is reserved. Other files stay, newest first, as far as the budget allows."""
        self.path.mkdir(parents=True, exist_ok=True)
        room, others = budget_bytes - len(self._reserved) * state_bytes, []
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.name not in self._reserved:
                    others.append((path.stat(), path))
        for stat, path in sorted(others, key=lambda pair: -pair[0].st_mtime):
            if (room := room - stat.st_size) < 0 or path.suffix:
                path.unlink(missing_ok=True)

    def has(self, digests: Sequence[str]) -> bool:
        return (self.path / fingerprint(digests)).exists()

    def read(self, digests: Sequence[str], out: np.ndarray) -> bool:
        """Into `out` (channels, rows, cols). False if the copy is absent or damaged."""

        def read_channel(index: int) -> str:
            os.preadv(file.fileno(), [out[index].data.cast("B")], index * out[index].nbytes)
            return digest_field(out[index])

        try:
            with (self.path / fingerprint(digests)).open("rb", buffering=0) as file:
                values = list(in_parallel(read_channel, range(len(out)), out[0].nbytes > 1e6))
                found = os.pread(file.fileno(), _SEAL_BYTES, out.nbytes) == _seal(digests, values)
        except OSError:
            found = False
        self.hits, self.misses = self.hits + found, self.misses + (not found)
        return found

    def offer(self, digests: Sequence[str], state: np.ndarray) -> bool:
        """False if the disk would not take it, which only costs speed."""
        try:
            if (name := fingerprint(digests)) in self._reserved:
                with Folder(str(self.path)).replacing(name, durable=False) as file:
                    file.write(state.data.cast("B"))
                    file.write(_seal(digests, [digest_field(field) for field in state]))
        except OSError:
            return False
        return True
