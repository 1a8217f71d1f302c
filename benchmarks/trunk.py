"""Super-resolution RMSE on the validation period: a model for each variable, against a shared trunk.

    python benchmarks/trunk.py CONFIG ROOT [--trunk-steps N]...

With a trunk, each variable is fine-tuned for a third of the config's steps.
"""

import argparse
import itertools

from baguan.tasks.config.loading import load_config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage, stages_until
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.verify.scorecard import ScorecardJob, read_scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("root")
    parser.add_argument("--trunk-steps", type=int, action="append", default=[])
    options = parser.parse_args()
    common = [f"root={options.root}", "evaluate.period=validation", "periods.synthetic=[]"]
    steps = load_config(options.config, common).superres.steps
    print("| Trunk steps | Steps a variable | RMSE |\n|---|---|---|")
    for trunk, own in [(0, steps), (0, steps // 3), *((n, steps // 3) for n in options.trunk_steps or [steps])]:
        pipeline = Pipeline(
            load_config(options.config, [*common, f"superres={{trunk_steps: {trunk}, steps: {own}}}"])
        )
        scored = [job for job in pipeline.scorecard.scored if job.leads == [0]]
        scorecard = ScorecardJob(scored, ["superres"], None)
        earlier = map(pipeline.jobs, stages_until(Stage.SUPERRES))
        for job in itertools.chain(*earlier, scored, [scorecard]):
            job.run(Reporter())
        rmse = read_scores(scorecard).query("metric == 'rmse' and model == 'superres' and region == 'all'")
        cells = ", ".join(f"{row.variable} {row.value:.4g}" for row in rmse.itertuples())
        print(f"| {trunk} | {own} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
