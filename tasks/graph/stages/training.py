"""The recipe's trainings of the forecaster."""

from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline, Waves


def waves(pipeline: Pipeline, stage: Stage) -> Waves:
    return [[job for job in pipeline.recipe.trainings if job.stage == stage]]


def check(pipeline: Pipeline, stage: Stage, reporter: Reporter) -> None:
    for job in (job for job in pipeline.recipe.trainings if job.stage == stage):
        job.rank_count()
    if loss := pipeline.config.forecaster.loss:
        loss.load()
