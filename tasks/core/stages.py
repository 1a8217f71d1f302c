"""The stages of the pipeline, in their order."""

import zlib
from enum import StrEnum

# The numbers with which models have been trained since the first release.
_SEEDS = {"superres": 2, "pretrain": 4, "finetune": 5, "rollout": 6, "downstream": 7}


class Stage(StrEnum):
    INGEST = "ingest"
    STATISTICS = "statistics"
    SUPERRES = "superres"
    SYNTHESIS = "synthesis"
    PRETRAIN = "pretrain"
    FINETUNE = "finetune"
    ROLLOUT = "rollout"
    ENSEMBLE = "ensemble"
    DOWNSTREAM = "downstream"
    EVALUATE = "evaluate"
    REPORT = "report"

    @property
    def seed(self) -> int:
        """Sets its random numbers apart from those of other stages, wherever it stands among them."""
        return _SEEDS.get(self, zlib.crc32(self.encode()))


# Those whose independent jobs each want a GPU.
ON_DEVICE = (Stage.SUPERRES, Stage.SYNTHESIS, Stage.EVALUATE)


def stages_until(last: Stage | None) -> list[Stage]:
    stages = list(Stage)
    return stages[: stages.index(last) + 1] if last else stages
