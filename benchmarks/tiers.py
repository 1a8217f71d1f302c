"""I/O wait against a throttled archive, with and without an SSD that holds 60% of the data. The data is simulated.

    python benchmarks/tiers.py FOLDER

The archive's bandwidth is set so that reading a step's samples takes twice as long as computing it.
"""

import argparse
import contextlib
import shutil
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from baguan.storage.folder import Folder
from baguan.tasks.config.loading import load_config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline

STEPS, WARM_UP = 120, 20
SETTINGS = [
    "coarse=null",
    "fine.resolution=1",
    "variables=[t2m, msl]",
    "periods={synthetic: [], train: 2024-01/2024-02}",
    "forecaster.network={patch: 9, width: 96, depth: 4}",
    f"forecaster.pretrain={{steps: {STEPS}, batch: 2, validations: 1, validation_samples: 1}}",
    "runtime={memory_gb: 0, checkpoint_seconds: 9999}",
]


class Nas:
    """One pipe that all threads share."""

    def __init__(self) -> None:
        self.bytes_a_second, self.bytes_read = np.inf, 0
        self._free_at, self._lock = 0.0, threading.Lock()

    def read_range(self, folder: Folder, name: str, start: int, end: int | None) -> bytes:
        data = folder.read_range(name, start, end)
        with self._lock:
            self.bytes_read += len(data)
            self._free_at = arrival = max(self._free_at, time.monotonic()) + len(data) / self.bytes_a_second
        time.sleep(max(0, arrival - time.monotonic()))
        return data


def train(root: Path, *changes: str) -> dict[str, float]:
    """The mean of each logged metric."""
    pipeline = Pipeline(load_config("demo", [*SETTINGS, f"root={root}", *changes]))
    for job in (*pipeline.jobs(Stage.INGEST), *pipeline.jobs(Stage.STATISTICS)):
        job.run(Reporter())
    for old in ("pretrain", "tensorboard"):
        shutil.rmtree(root / old, ignore_errors=True)
    (job := pipeline.recipe.trainings[0]).run(Reporter())
    events = EventAccumulator(str(root / "tensorboard" / job.place)).Reload()
    settled = {tag: [e.value for e in events.Scalars(tag) if e.step > WARM_UP] for tag in events.Tags()["scalars"]}
    return {tag: float(np.mean(values)) for tag, values in settled.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, nas = parser.parse_args().folder.resolve(), Nas()
    Folder.ranges_of = lambda *arguments: contextlib.nullcontext(partial(nas.read_range, *arguments))
    train(folder / "nas", "forecaster.pretrain.steps=21")
    nas.bytes_read = 0
    free = train(folder / "nas")
    nas.bytes_a_second = nas.bytes_read / STEPS / (2 * free["seconds/step"])
    pipeline = Pipeline(load_config("demo", [*SETTINGS, f"root={folder / 'nas'}"]))
    series = pipeline.recipe.experiment.real(pipeline.periods.train)
    ssd = f"runtime.ssd={{path: {folder / 'ssd'}, gb: {0.6 * len(series) * series.state_bytes / 1e9}}}"
    print("| | Step (ms) | I/O wait | SSD hits |\n|---|---|---|---|")
    for name, means in {
        "Unthrottled": free,
        "Direct": train(folder / "nas"),
        "Tiers": train(folder / "nas", ssd),
    }.items():
        step, wait, hits = means["seconds/step"], means["seconds/waiting for data"], means.get("SSD hit rate", 0)
        print(f"| {name} | {1e3 * step:.0f} | {wait / step:.1%} | {hits:.0%} |")


if __name__ == "__main__":
    main()
