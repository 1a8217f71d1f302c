"""What the jobs that train a model have in common."""

from baguan.storage.checkpoints import pack
from baguan.storage.fingerprint import canonical_json
from baguan.tasks.experiment import Experiment
from baguan.tasks.forecast.model_files import CURVE, DESCRIPTION, FORMAT_VERSION, WEIGHTS
from baguan.tasks.jobs import OutputJob
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.tensorboard_log import TensorBoardLog
from baguan.tasks.training.trainer import Objective, Trainer

TENSORBOARD = "tensorboard"


class TrainingJob(OutputJob):
    def __init__(self, experiment: Experiment, optimisation: Optimisation, stage: Stage, subject: str = "") -> None:
        super().__init__(experiment.root, stage, subject)
        self.experiment, self.optimisation = experiment, optimisation

    def train(self, objective: Objective, reporter: Reporter) -> None:
        """Writes the weights and the curve."""
        seed, runtime = [self.experiment.seed, list(Stage).index(self.stage)], self.experiment.runtime
        log = TensorBoardLog(self.root / TENSORBOARD / self.place)
        trainer = Trainer(
            objective, self.optimisation, seed, runtime, self.checkpoints, log, reporter, self.lease.check
        )
        self.output.write(CURVE, canonical_json(trainer.train()).encode())
        self.output.write(WEIGHTS, pack(objective.model.state_dict()))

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
        self.output.write(DESCRIPTION, canonical_json(description).encode())
