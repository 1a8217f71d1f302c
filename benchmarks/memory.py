"""Peak memory and time of each stage, on simulated data with narrow networks.

python benchmarks/memory.py full-size ROOT    # 1801×3600, 82 channels, a few times; needs 45 GB of disk
python benchmarks/memory.py growth ROOT       # 1°, a period and then ten times that period
"""

import argparse
import contextlib
import json
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

_BRIEF = {"steps": 2, "batch": 1, "validations": 1, "validation_samples": 1}
_NARROW = {"width": 8, "heads": 1}
COMMON = {
    "extends": "paper",
    "superres": {
        "network": {**_NARROW, "depths": [1], "window": 4, "learned_channels": 1, "detail_channels": 1},
        **_BRIEF,
    },
    "synthesis": {"precision": "grib"},
    "forecaster": {
        "network": {**_NARROW, "depth": 2, "token_width": 8, "ensemble_queries": 1, "window": [10, 10]},
        "partitions": 1,
        "pretrain": _BRIEF,
        "finetune": _BRIEF,
        "rollout": {**_BRIEF, "steps": 4, "horizon": 2, "buffer": 1},
    },
    "evaluate": {"max_lead_hours": 6},
}


def config(coarse: float, fine: float, times: dict[str, int], memory_gb: float) -> dict[str, Any]:
    starts = {name: np.datetime64(f"{2020 + index}-01-01T00") for index, name in enumerate(times)}
    return COMMON | {
        "coarse": {"source": "simulated", "like": "era5", "resolution": coarse},
        "fine": {"source": "simulated", "like": "ifs", "resolution": fine},
        "periods": {
            "superres": [],
            **{n: f"{starts[n]}/{starts[n] + 6 * (count - 1)}" for n, count in times.items()},
        },
        "runtime": {"device": "cpu", "memory_gb": memory_gb, "prefetch_gb": 0.1, "replay_checkpoint_gb": 1},
    }


def measure(settings: dict[str, Any], root: Path) -> None:
    """Memory is the resident size of the command and its Prefect server together, sampled every 20 ms."""
    root.mkdir(parents=True, exist_ok=True)
    (root / "memory.yaml").write_text(json.dumps(settings | {"root": "."}))
    peaks, seconds, peak = defaultdict[str, int](int), defaultdict[str, float](float), 0
    command = [sys.executable, "-m", "baguan.flows.cli", "run", str(root / "memory.yaml")]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as run:

        def sample() -> None:
            nonlocal peak
            children: list[psutil.Process] = []
            while run.poll() is None:
                with contextlib.suppress(psutil.Error):
                    children = children or run.children()
                    peak = max(peak, sum(process.memory_info().rss for process in (run, *children)))
                time.sleep(0.02)

        threading.Thread(target=sample, daemon=True).start()
        last = None
        for line in run.stdout:
            if line.startswith(("Completed", "Cached")):
                stage, now = line.split()[1], time.monotonic()
                print(f"{peak / 1e9:5.1f} GB  {line}", end="", file=sys.stderr)
                peaks[stage], peak = max(peaks[stage], peak), 0
                seconds[stage], last = seconds[stage] + now - (last or now), now
    if run.returncode:
        sys.exit("The run failed.")
    print("| Stage | Peak GB | Seconds |\n|---|---|---|")
    print(*(f"| {stage} | {peaks[stage] / 1e9:.2f} | {seconds[stage]:.0f} |" for stage in peaks), sep="\n")
    print(f"| all | {max(peaks.values()) / 1e9:.2f} | {sum(seconds.values()):.0f} |\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["full-size", "growth"])
    parser.add_argument("root", type=Path)
    options = parser.parse_args()
    if options.which == "full-size":
        measure(config(0.25, 0.1, {"synthetic": 2, "train": 3, "validation": 2, "test": 2}, 2), options.root)
        return
    for count in (128, 1280):
        print(f"{count} times in each period but validation\n")
        times = {"synthetic": count, "train": count, "validation": 8, "test": count}
        few = {"variables": ["t2m", "msl"], "statics": ["lsm"]}
        measure(config(2.5, 1, times, 0.05) | few, options.root / str(count))


if __name__ == "__main__":
    main()
