"""Time a whole run of a config and print its headline RMSEs as Markdown.

Fails unless the forecaster beats persistence at 6 and 24 h and super-resolution beats bicubic.

    python benchmarks/skill.py CONFIG --root FOLDER [--set KEY=VALUE]...
"""

import argparse
import json
import subprocess
import sys
import time

import pandas as pd

from baguan.tasks.report.numbers import rounded

LEADS = (6, 24, 72)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--root", required=True)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    baguan = [sys.executable, "-m", "baguan.flows.cli"]
    arguments = [options.config, *(f"--set={change}" for change in (f"root={options.root}", *options.set))]

    started = time.monotonic()
    subprocess.run([*baguan, "run", *arguments], check=True)
    minutes = (time.monotonic() - started) / 60

    plan = json.loads(subprocess.check_output([*baguan, "plan", "--json", *arguments]))
    scores = pd.read_csv(plan["outputs"]["scores"]).query("metric == 'rmse' and region == 'all'")
    rmse = scores.set_index(["variable", "model", "lead_hours"]).value
    print(f"\n{minutes:.1f} minutes\n\n| Variable | Forecaster | Persistence | Super-resolved | Bicubic |")
    print("|---|---|---|---|---|")
    beaten = []
    for name in scores.variable.unique():
        own = rmse[name]
        curves = [
            " / ".join(rounded(own[model, lead]) for lead in LEADS) for model in ("forecaster", "persistence")
        ]
        print(f"| {name} | {' | '.join(curves)} | {rounded(own['superres', 0])} | {rounded(own['bicubic', 0])} |")
        contests = [("superres", "bicubic", 0), ("forecaster", "persistence", 6), ("forecaster", "persistence", 24)]
        beaten += [f"{name} by {base} at {h} h" for model, base, h in contests if own[model, h] >= own[base, h]]
    if beaten:
        sys.exit(f"Beaten: {', '.join(beaten)}")


if __name__ == "__main__":
    main()
