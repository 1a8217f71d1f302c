"""The stages of the pipeline, in their order."""

from enum import StrEnum


class Stage(StrEnum):
    INGEST = "ingest"
    STATISTICS = "statistics"
    SUPERRES = "superres"
    SYNTHESIS = "synthesis"
    PRETRAIN = "pretrain"
    FINETUNE = "finetune"
    ROLLOUT = "rollout"
    DOWNSTREAM = "downstream"
    EVALUATE = "evaluate"
    REPORT = "report"


def stages_until(last: Stage | None) -> list[Stage]:
    stages = list(Stage)
    return stages[: stages.index(last) + 1] if last else stages
