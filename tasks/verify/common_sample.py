"""All models' records, summed over the starts that they have in common."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from baguan.storage.periods import Period
from baguan.tasks.verify.cases import Subject
from baguan.tasks.verify.records import Chunk, RecordReader, chunks_of


def _started(chunk: Chunk, size: int) -> np.ndarray:
    """Which starts a model has forecast at all."""
    counts = [
        records[..., 0] for subject, records in chunk.items() if subject.family in ("errors", "probabilistic")
    ]
    return np.any([np.zeros(size, bool), *((count > 0).any(axis=(1, 2)) for count in counts)], axis=0)


def common_records(
    readers: Mapping[str, RecordReader], period: Period
) -> Iterator[tuple[np.ndarray, Subject, dict[str, np.ndarray]]]:
    """A chunk's starts, a subject, and each model's records of it, which are zero outside the common sample.

    A start counts if every model forecast from it. Within it, a variable counts at a lead if every model that
    ever has that variable at that lead has it here. Analyses at lead 0 are compared among themselves.
    """
    rivals: dict[Subject, list[str]] = defaultdict(list)
    for model, reader in readers.items():
        for subject in reader.offered:
            rivals[subject].append(model)
    forecasts = {model for subject, models in rivals.items() if subject.leads != (0,) for model in models}
    for starts, *own in zip(
        chunks_of(period), *(reader.chunks(period) for reader in readers.values()), strict=True
    ):
        chunks = dict(zip(readers, own, strict=True))
        started = np.all(
            [np.ones(len(starts), bool), *(_started(chunks[m], len(starts)) for m in forecasts)], axis=0
        )
        for subject, models in rivals.items():
            if not (present := {model: chunks[model][subject] for model in models if subject in chunks[model]}):
                continue
            shared = np.ones(next(iter(present.values())).shape[:-1], bool)
            shared &= started[:, None, None] | (subject.leads == (0,))
            for model in models:
                has = ~np.isnan(present[model][..., 0]) if model in present else False
                shared &= has | ~readers[model].offered[subject][:, None]
            yield starts, subject, {m: np.where(shared[..., None], np.nan_to_num(r), 0) for m, r in present.items()}
