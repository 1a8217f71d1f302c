"""The statistics of each start, kept in a file for every few weeks. Any set of starts can then be scored again."""

import json
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import safetensors.numpy
import torch

from baguan.storage.checkpoints import Checkpoints
from baguan.storage.fingerprint import canonical_json, digest_bytes
from baguan.storage.outputs import Output
from baguan.storage.periods import Period
from baguan.tasks.verify.cases import Subject

START_EVERY_HOURS = 12
_STARTS_IN_A_CHUNK = 64
_INDEX = "records.json"

# Each (starts, leads, places, statistics), NaN where nothing was forecast.
Chunk = dict[Subject, np.ndarray]


def chunks_of(period: Period) -> list[np.ndarray]:
    """All of the period's 00 and 12 UTC times, so that every model's chunks line up."""
    starts = period.times(START_EVERY_HOURS)
    return np.split(starts, range(_STARTS_IN_A_CHUNK, len(starts), _STARTS_IN_A_CHUNK))


def _subject(key: str) -> Subject:
    return Subject._make(tuple(part) if isinstance(part, list) else part for part in json.loads(key))


def _file(number: int) -> str:
    return f"records-{number:04}.safetensors"


class RecordWriter:
    """Holds one chunk in memory. `done` is the last start that is fully recorded."""

    def __init__(self, output: Output, checkpoints: Checkpoints, period: Period, first: int = 0) -> None:
        self.output, self.checkpoints, self.chunks = output, checkpoints, chunks_of(period)
        self.number, self.done = first, -np.inf
        self._chunk: Chunk = {}
        self._offered: dict[str, list[int]] = {}

    def add(self, subject: Subject, starts: np.ndarray, lead: int, records: np.ndarray) -> None:
        own = self.chunks[self.number]
        if subject not in self._chunk:
            self._chunk[subject] = np.full((len(own), len(subject.leads), *records.shape[1:]), np.nan, np.float32)
        whole = np.isfinite(records).all(axis=-1, keepdims=True)
        self._chunk[subject][np.searchsorted(own, starts), subject.leads.index(lead)] = np.where(
            whole, records, np.nan
        )

    def close_chunk(self) -> None:
        arrays = {json.dumps(subject): records for subject, records in self._chunk.items()}
        for key, records in arrays.items():
            leads = np.flatnonzero((records[..., 0] > 0).any(axis=(0, 2))).tolist()
            self._offered[key] = sorted({*self._offered.get(key, []), *leads})
        self.output.write(_file(self.number), safetensors.numpy.save(arrays))
        self.number, self._chunk = self.number + 1, {}

    def close(self) -> None:
        self.output.write(_INDEX, canonical_json(sorted(self._offered.items())).encode())

    def save(self) -> None:
        tensors = {json.dumps(subject): torch.from_numpy(records) for subject, records in self._chunk.items()}
        notes = {"number": self.number, "done": self.done, "offered": self._offered, "written": self.output.written}
        self.checkpoints.save(sum(int((chunk <= self.done).sum()) for chunk in self.chunks), tensors, notes)

    def resume(self, warn: Callable[[str], None]) -> bool:
        if not (checkpoint := self.checkpoints.latest(warn)):
            return False
        (tensors, notes), folder = checkpoint, self.output.folder
        for name, entry in notes["written"].items():
            if not folder.exists(name) or digest_bytes(folder.read(name)) != entry["digest"]:
                warn(f"{folder.locate(name)} is lost or damaged; scoring starts again.")
                self.checkpoints.folder.delete_all()
                return False
        self.number, self.done, self._offered = notes["number"], notes["done"], notes["offered"]
        self._chunk = {_subject(key): records.numpy().copy() for key, records in tensors.items()}
        self.output.written = notes["written"]
        return True


def gather(parts: Sequence[Output], output: Output) -> None:
    """Write what one writer of all their chunks would have."""
    offered: dict[str, set[int]] = {}
    for part in parts:
        for key, leads in json.loads(part.read(_INDEX)):
            offered.setdefault(key, set()).update(leads)
        for name in part.names():
            if name != _INDEX:
                output.write(name, part.read(name))
    output.write(_INDEX, canonical_json([(key, sorted(offered[key])) for key in sorted(offered)]).encode())


class RecordReader:
    """`offered` has, for each subject, whether the model ever forecast it at each of its leads."""

    def __init__(self, output: Output) -> None:
        self.output = output
        index = ((_subject(key), leads) for key, leads in json.loads(output.read(_INDEX)))
        self.offered = {one: np.isin(np.arange(len(one.leads)), leads) for one, leads in index if leads}

    def chunks(self, period: Period) -> Iterator[Chunk]:
        for number in range(len(chunks_of(period))):
            arrays = safetensors.numpy.load(self.output.read(_file(number)))
            yield {_subject(key): records for key, records in arrays.items()}
