"""The partitions of the synthetic archive."""

from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.pipeline import Pipeline, Waves


def waves(pipeline: Pipeline, stage: Stage) -> Waves:
    return [synthesis.jobs] if (synthesis := pipeline.recipe.synthesis) else []
