"""Kill a short pipeline at random moments, and demand the weights and scores of an undisturbed run.

    python benchmarks/faults.py [--kills 30] [--seed 0]

The data is simulated. A moment is a random delay after a random task has begun, so that kills land in the
work and not in Python's start-up. A pipeline that finishes is compared, and the kills go on in a new root.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prefect.settings import get_current_settings

from baguan.flows.server.connection import prefect_server

BAGUAN = [sys.executable, "-m", "baguan.flows.cli"]
SHORT = [
    "variables=[t2m, sst, tp6h]",
    "periods={synthetic: 2023-01, train: 2024-01, validation: 2024-02-01/2024-02-05, test: 2024-02-06/2024-02-15}",
    "runtime.checkpoint_seconds=0.1",
    *(
        f"{part}.steps=25"
        for part in ("superres", "forecaster.pretrain", "forecaster.finetune", "forecaster.rollout")
    ),
]
_LONGEST_DELAY_SECONDS = 1.0


def arguments(root: Path) -> list[str]:
    return ["demo", *(f"--set={change}" for change in (*SHORT, f"root={root}"))]


def results(root: Path) -> list[bytes]:
    outputs = json.loads(subprocess.check_output([*BAGUAN, "plan", "--json", *arguments(root)]))["outputs"]
    return [Path(outputs[name]).read_bytes() for name in ("forecaster", "scores")]


def run(root: Path, killer: random.Random | None) -> str | None:
    """Returns the last task that ended before the kill, or None if the pipeline finished."""
    to_complete, last = killer.randint(1, 3) if killer else -1, None
    with subprocess.Popen([*BAGUAN, "run", *arguments(root)], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            to_complete -= line.startswith("Completed")
            if killer and to_complete == 0:
                time.sleep(killer.uniform(0, _LONGEST_DELAY_SECONDS))
                process.kill()
                last = line.split(maxsplit=1)[1].rpartition(" (")[0]
                break
    if process.returncode > 0:
        sys.exit(f"The run in {root} failed.")
    return last if process.returncode else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    killer, kills, pipelines = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as folder, prefect_server():
        api = get_current_settings().api
        os.environ["PREFECT_API_URL"] = str(api.url)
        if api.auth_string:
            os.environ["PREFECT_API_AUTH_STRING"] = api.auth_string.get_secret_value()
        run(Path(folder) / "undisturbed", None)
        expected = results(Path(folder) / "undisturbed")
        while kills < options.kills:
            root = Path(folder) / str(pipelines := pipelines + 1)
            while last := run(root, killer if kills < options.kills else None):
                print(f"Kill {(kills := kills + 1)}: after {last}", flush=True)
            if results(root) != expected:
                sys.exit(f"Pipeline {pipelines} ended with other weights or scores.")
    print(f"{kills} kills in {pipelines} pipelines, all with the weights and scores of an undisturbed run.")


if __name__ == "__main__":
    main()
