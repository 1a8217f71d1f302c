"""What the jobs that train a model have in common."""

import math
from typing import Any

from baguan.models.speed import Footprint
from baguan.storage.checkpoints import Tensors, pack
from baguan.storage.fingerprint import canonical_json
from baguan.storage.outputs import Output
from baguan.tasks.core.devices import peak_gpu_bytes
from baguan.tasks.core.jobs import Cost
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.ingest.experiment import Experiment, ExperimentJob
from baguan.tasks.model.files import CURVE, DESCRIPTION, FORMAT_VERSION, WEIGHTS
from baguan.tasks.training.objective import Objective
from baguan.tasks.training.ranks import current_ranks
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.tensorboard_log import TensorBoardLog
from baguan.tasks.training.trainer import Trainer

TENSORBOARD = "tensorboard"
MODEL_KEYS = ("seed", "variables", "statics", "periods.train", "periods.validation")
_TIME = "time.json"
_TENSORBOARD_BYTES_A_STEP = 100
# For each token, channel and block, what autograd keeps of a Swin block in float32.
_ACTIVATION_BYTES = 88


class TrainingJob(ExperimentJob):
    uses = ("baguan.models", "baguan.tasks.model", "baguan.tasks.training")

    def __init__(
        self,
        experiment: Experiment,
        optimisation: Optimisation,
        stage: Stage,
        subject: str = "",
        inherited: tuple[str, Output] | None = None,
    ) -> None:
        super().__init__(experiment, stage, subject, inherited)
        self.optimisation, self.ranks = optimisation, current_ranks()

    def training_cost(self, network: Footprint, at_once: int, constants: int, recompute: bool = False) -> Cost:
        """Weights, gradients and two moments take 16 bytes a parameter; a backward pass, twice a forward one.
        `constants` are the bytes of the model's masks and statics."""
        steps, batch, state = self.optimisation.steps, self.optimisation.batch, 16 * network.parameters
        a_block = network.stream * _ACTIVATION_BYTES / (1 if self.experiment.runtime.bfloat16 is False else 1.6)
        activations = a_block + 4 * network.stream * network.blocks if recompute else a_block * network.blocks
        return Cost(
            kept=4 * network.parameters + constants + _TENSORBOARD_BYTES_A_STEP * steps,
            checkpoints=3 * (state + constants),
            host_memory=2 * state,
            gpu_memory=state + at_once * activations,
            flops=3 * network.flops * steps * batch,
        )

    def train(self, objective: Objective, reporter: Reporter) -> Tensors:
        """Writes the curve and the weights, and returns these."""
        seed, runtime = [self.experiment.seed, self.stage.seed], self.experiment.runtime
        log = TensorBoardLog(self.root / TENSORBOARD / self.place)
        # The lease of several ranks is held by the process that started them.
        guard = self.lease.check if self.ranks.size == 1 else lambda: None
        trainer = Trainer(
            objective, self.optimisation, seed, runtime, self.checkpoints, log, reporter, self.ranks, guard
        )
        weights = trainer.train()
        if self.ranks.is_leader:
            self.output.write(CURVE, canonical_json(trainer.progress.curve).encode())
            self.output.write(WEIGHTS, pack(weights))
            # Outside the manifest, whose digest must be the same for the same result.
            times = {"seconds": trainer.progress.seconds, "latest steps": list(trainer.latest)}
            self.output.folder.write_json(_TIME, times | {"gpu_bytes": peak_gpu_bytes(runtime)})
        return weights

    def measurements(self) -> dict[str, Any]:
        """The seconds and the wait for data of its `latest steps`, and the leading rank's peak `gpu_bytes`."""
        return self.output.folder.read_json(_TIME)

    def seconds(self) -> float:
        """What its steps took of the GPUs or else the processors, in all. NaN if that was not recorded."""
        return (self.output.folder.read_json(_TIME) or {"seconds": math.nan})["seconds"]

    def describe(self, recipe: str, **particulars: object) -> None:
        experiment = self.experiment
        description = {
            "format": FORMAT_VERSION,
            "recipe": recipe,
            "data": experiment.data_label,
            "channels": [channel.to_json() for channel in experiment.channels],
            "statics": [channel.name for channel in experiment.statics],
            "grid": experiment.grid.to_json(),
            "inputs": self.decided_by,
            **particulars,
        }
        if self.ranks.is_leader:
            self.output.write(DESCRIPTION, canonical_json(description).encode())
