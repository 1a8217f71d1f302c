"""What one process has found in storage, for the ranks that it starts.

At the paper's size, finding that the inputs are complete means a look at each of 3 million shards. Every field is
still checked against its digest as it is read.
"""

from typing import Any

from baguan.tasks.core.jobs import OutputJob
from baguan.tasks.graph.recipes.recipe import Recipe
from baguan.tasks.training.stage import ForecasterJob

# In the training's folder, while it runs.
FINDINGS = "findings.json"


def _outputs(recipe: Recipe) -> list[OutputJob]:
    return [*recipe.statistics_jobs(), *recipe.superres, *recipe.trainings]


def findings_for(training: ForecasterJob, recipe: Recipe) -> dict[str, Any]:
    """As JSON. The training's own inputs must be ready."""
    _ = training.decided_by
    return {
        # Those that the training has asked about, and so will again.
        "outputs": {job.name: [job.place, job.decided_by] for job in _outputs(recipe) if "decided_by" in vars(job)},
        "unusable": {role: ingest.unusable for role, ingest in recipe.ingests.items()},
        "synthesis": bool(training.synthesis),
    }


def adopt(findings: dict[str, Any], recipe: Recipe) -> None:
    for role, unusable in findings["unusable"].items():
        recipe.ingests[role].unusable = unusable
    for job in _outputs(recipe):
        if job.name in findings["outputs"]:
            job.place, job.decided_by = findings["outputs"][job.name]
    if recipe.synthesis:
        recipe.synthesis.vouched_for = findings["synthesis"]
