"""What the jobs that train a model have in common."""

from baguan.storage.checkpoints import Tensors, pack
from baguan.storage.fingerprint import canonical_json
from baguan.tasks.experiment import Experiment
from baguan.tasks.forecast.model_files import CURVE, DESCRIPTION, FORMAT_VERSION, WEIGHTS
from baguan.tasks.jobs import OutputJob
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.training.objective import Objective
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.team import Team
from baguan.tasks.training.tensorboard_log import TensorBoardLog
from baguan.tasks.training.trainer import Trainer

TENSORBOARD = "tensorboard"


class TrainingJob(OutputJob):
    def __init__(self, experiment: Experiment, optimisation: Optimisation, stage: Stage, subject: str = "") -> None:
        super().__init__(experiment.root, stage, subject)
        self.experiment, self.optimisation = experiment, optimisation
        self.team = Team()

    def train(self, objective: Objective, reporter: Reporter) -> Tensors:
        """Writes the curve and the weights, and returns these."""
        seed, runtime = [self.experiment.seed, list(Stage).index(self.stage)], self.experiment.runtime
        log = TensorBoardLog(self.root / TENSORBOARD / self.place)
        # The lease of several ranks is held by the process that started them.
        guard = self.lease.check if self.team.size == 1 else lambda: None
        trainer = Trainer(
            objective, self.optimisation, seed, runtime, self.checkpoints, log, reporter, self.team, guard
        )
        weights = trainer.train()
        if self.team.leads:
            self.output.write(CURVE, canonical_json(trainer.progress.curve).encode())
            self.output.write(WEIGHTS, pack(weights))
        return weights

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
        if self.team.leads:
            self.output.write(DESCRIPTION, canonical_json(description).encode())
