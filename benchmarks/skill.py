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

LEADS = (6, 24, 48, 72)
CONTESTS = [("superres", "bicubic", 0), ("forecaster", "persistence", 6), ("forecaster", "persistence", 24)]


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
    rmse = scores.set_index(["variable", "model", "lead_hours"]).value.sort_index()
    print(f"\n{minutes:.1f} minutes\n\n| Variable | Model | RMSE at 0, or at {LEADS} h |\n|---|---|---|")
    for (name, model), own in rmse.groupby(["variable", "model"]):
        shown = [lead for lead in own[name, model].index if lead in (0, *LEADS) or model.startswith("subseasonal")]
        print(f"| {name} | {model} | {' / '.join(f'{own[name, model, lead]:.4g}' for lead in shown)} |")
    beaten = [
        f"{name} by {base} at {lead} h"
        for name in scores.variable.unique()
        for model, base, lead in CONTESTS
        if rmse.get((name, model, lead), -1) >= rmse.get((name, base, lead), 0)
    ]
    if beaten:
        sys.exit(f"Beaten: {', '.join(beaten)}")


if __name__ == "__main__":
    main()
