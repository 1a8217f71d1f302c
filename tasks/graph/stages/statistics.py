"""Each channel's normalisation, mask and climatology."""

from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline, Waves


def waves(pipeline: Pipeline, stage: Stage) -> Waves:
    return [pipeline.recipe.statistics_jobs()]


def check(pipeline: Pipeline, stage: Stage, reporter: Reporter) -> None:
    for role, ingest in pipeline.ingests.items():
        times = pipeline.recipe.needed_periods()[role].times(ingest.step_hours)
        ingest.require_analyses(pipeline.channels, times, coming=True)
    pipeline.recipe.check(reporter)
