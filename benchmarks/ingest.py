"""Ingesting and reading global 0.25° GRIB, beside anemoi-datasets.

    python benchmarks/ingest.py FIELDS.grib FOLDER --anemoi VENV [--times 400]

FIELDS.grib holds 2t, 10u, msl, z 500, t 850 and u 500 at one time. They are repeated under made-up dates, each
turned by another angle. VENV is an environment of its own with `anemoi-datasets[create]`, which needs zarr 2.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import eccodes
import numpy as np

from baguan.storage.ssd import SsdTier
from baguan.tasks.config.loading import load_config
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.training.prefetch import Prefetcher

_FIRST = np.datetime64("2020-01-01T00")
_READS = 200
ANEMOI_READER = """
import sys, time, numpy as np
from anemoi.datasets import open_dataset
dataset = open_dataset(sys.argv[1])
order = np.random.default_rng(0).integers(len(dataset), size=int(sys.argv[2])).tolist()
for _ in range(2):
    started = time.perf_counter()
    total = sum(dataset[index].nbytes for index in order)
print(total / (time.perf_counter() - started))
"""


def write_grib(sample: Path, target: Path, times: int) -> None:
    with sample.open("rb") as file:
        messages = list(iter(lambda: eccodes.codes_grib_new_from_file(file), None))
    fields = [eccodes.codes_get_values(message).reshape(721, 1440) for message in messages]
    with target.open("wb") as file:
        for index in range(times):
            moment = (_FIRST + 6 * index).item()
            for message, field in zip(messages, fields, strict=True):
                eccodes.codes_set(message, "dataDate", int(f"{moment:%Y%m%d}"))
                eccodes.codes_set(message, "dataTime", 100 * moment.hour)
                eccodes.codes_set_values(message, np.roll(field, 3 * index, axis=1).ravel())
                eccodes.codes_write(message, file)


def timed(command: list[object], grib: Path) -> float:
    """Each command finds the GRIB in the page cache, and nothing waiting to be written."""
    with grib.open("rb") as file:
        while file.read(2**20):
            pass
    os.sync()
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - started


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def reading_speed(config: Path, ssd: Path | None = None) -> float:
    """Random states through the trainer's prefetcher, each checked against its digests; the second pass counts."""
    pipeline = Pipeline(load_config(str(config)))
    series = pipeline.recipe.experiment.real(pipeline.periods.train)
    order = series.times[np.random.default_rng(0).integers(len(series), size=_READS)]
    if ssd:
        series.ssd = SsdTier(ssd)
        series.ssd.reserve([series.digests(time) for time in order.tolist()])
    for _ in range(2):
        os.sync()
        started = time.perf_counter()
        loader = Prefetcher((lambda time=time: series.read([time]) for time in order), depth=4)
        total = sum(loader.take().nbytes for _ in order)
    return total / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--anemoi", type=Path, required=True)
    parser.add_argument("--times", type=int, default=400)
    options = parser.parse_args()
    folder, last = options.folder.resolve(), _FIRST + 6 * (options.times - 1)
    grib, ours, theirs = folder / f"made-up-dates-{options.times}.grib", folder / "baguan", folder / "anemoi.zarr"
    folder.mkdir(exist_ok=True)
    if not grib.exists():
        write_grib(options.sample, grib, options.times)
    for old in (ours, theirs):
        shutil.rmtree(old, ignore_errors=True)
    config = {"root": str(ours), "variables": ["t2m", "u10", "msl", "z_500", "t_850", "u_500"]}
    config |= {"fine": {"source": "files", "paths": str(grib)}, "periods": {"train": f"{_FIRST}/{last}"}}
    (folder / "baguan.yaml").write_text(json.dumps(config))
    dates = {"start": f"{_FIRST}:00:00", "end": f"{last}:00:00", "frequency": "6h"}
    (folder / "anemoi.yaml").write_text(json.dumps({"dates": dates, "input": {"grib": {"path": str(grib)}}}))

    tools = options.anemoi / "bin"
    seconds = [
        timed([sys.executable, "-m", "baguan.flows.cli", "run", folder / "baguan.yaml", "--until", "ingest"], grib),
        timed([tools / "anemoi-datasets", "create", folder / "anemoi.yaml", theirs], grib),
    ]
    reader = [tools / "python", "-c", ANEMOI_READER, theirs, str(_READS)]
    their_speed = float(subprocess.check_output(reader)) / 1e9
    rows = {
        "Ingest (s)": seconds,
        "Archive (GB)": [size(ours) / 1e9, size(theirs) / 1e9],
        "Reading the archive (GB/s)": [reading_speed(folder / "baguan.yaml") / 1e9, their_speed],
        "Reading the SSD tier (GB/s)": [reading_speed(folder / "baguan.yaml", ours / "ssd") / 1e9, their_speed],
    }
    print(f"{grib.stat().st_size / 1e9:.1f} GB of GRIB\n")
    print("| | Baguan | anemoi-datasets | Ratio |\n|---|---|---|---|")
    for name, (one, other) in rows.items():
        print(f"| {name} | {one:.2f} | {other:.2f} | {one / other:.2f} |")


if __name__ == "__main__":
    main()
