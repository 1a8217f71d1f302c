import itertools
import json
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import Recorder, Stop, StopAt, trainings_of, wait_for

from baguan.storage.checkpoints import Checkpoints
from baguan.storage.errors import BaguanError
from baguan.storage.folder import Folder
from baguan.storage.series import Series
from baguan.tasks.config.loading import load_config
from baguan.tasks.core.interruption import stop_requested
from baguan.tasks.core.stages import Stage
from baguan.tasks.model.files import load_forecaster
from baguan.tasks.training import objectives
from baguan.tasks.training.objective import Draw, Objective
from baguan.tasks.training.objectives import Replay
from baguan.tasks.training.optimisers import learning_rate
from baguan.tasks.training.ranks import Ranks
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.tensorboard_log import TensorBoardLog
from baguan.tasks.training.trainer import Trainer

DEMO = load_config("demo")
EVERY_STEP = "runtime.checkpoint_seconds=0"


class Line(Objective):
    """Learns a weight of 1, with a NaN loss at the given calls."""

    def __init__(self, broken=(), validations=None):
        self.model, self.broken, self.calls = torch.nn.Linear(1, 1, bias=False), broken, 0
        torch.nn.init.zeros_(self.model.weight)
        self.validations, self.validated = validations, []

    validation_size = 1

    def loads(self, draws):
        return (lambda: None for _ in draws)

    def losses(self, batch, runner):
        self.calls += 1
        return (self.model.weight[0] - 1).abs() * (np.nan if self.calls in self.broken else 1)

    def validation_losses(self, indices):
        self.validated.append(self.model.weight.item())
        return torch.tensor([self.validations.pop(0) if self.validations else 0.0])


def train_line(objective, folder, **changes):
    settings = DEMO.forecaster.pretrain.model_copy(update={"steps": 30, "keep": "last", **changes})
    runtime, reporter = DEMO.runtime.model_copy(update={"checkpoint_seconds": 0}), Recorder()
    weights = Trainer(
        objective,
        settings,
        [0],
        runtime,
        Checkpoints(Folder(str(folder))),
        TensorBoardLog(Folder(f"{folder}-log")),
        reporter,
        Ranks(),
    ).train()
    objective.model.load_state_dict(weights)
    return reporter.messages


def test_the_papers_schedules():
    stages = load_config("paper").forecaster
    rates = [learning_rate(stages.pretrain, step) for step in (2499, 4999, 127_500, 249_999)]
    assert rates == pytest.approx([2.5e-4, 5e-4, 2.5e-4, 1e-8], rel=1e-3)
    assert {learning_rate(stages.rollout, step) for step in (0, 4999)} == {2e-6}


def test_one_bad_step_is_skipped(tmp_path):
    objective = Line(broken=[3])
    assert "Step 3" in train_line(objective, tmp_path)[0]
    assert 0 < objective.model.weight.item() < 1


def test_divergence_stops_training_and_reaches_no_checkpoint(tmp_path):
    with pytest.raises(BaguanError, match="learning_rate"):
        train_line(Line(broken=range(5, 99)), tmp_path)
    tensors, notes = Checkpoints(Folder(str(tmp_path))).latest(pytest.fail)
    assert notes["progress"]["step"] == 4 and np.isfinite(notes["progress"]["loss_sum"])
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("keep", "losses", "chosen"),
    [("best", [4, 3, 1, 2], 2), ("best", [1, 3, 2, 2], 0), ("best", [np.nan, 3, 1, 2], 2), ("last", [3, 1, 2], 2)],
)
def test_which_weights_are_kept(tmp_path, keep, losses, chosen):
    objective = Line(validations=losses)
    messages = train_line(objective, tmp_path, validations=3, keep=keep)
    assert objective.model.weight.item() == objective.validated[chosen]
    assert any("started from" in message for message in messages) == (chosen == 0)


def test_a_stage_that_only_does_harm_hands_on_its_starting_weights_also_after_a_resume(finished):
    pipeline = finished.pipeline(EVERY_STEP, "forecaster.rollout={keep: best, learning_rate: 3}")
    (job,) = pipeline.jobs(Stage.ROLLOUT)
    with pytest.raises(Stop):
        job.run(StopAt(2))
    job.run(Recorder())
    assert job.output.digest("model.safetensors") == job.previous.output.digest("model.safetensors")


@pytest.mark.parametrize("stage", [Stage.SUPERRES, Stage.PRETRAIN, Stage.FINETUNE, Stage.ROLLOUT])
def test_an_interrupted_training_ends_with_the_same_bits(finished, stage):
    job = finished.pipeline(EVERY_STEP).jobs(stage)[0]
    expected = job.output.digest()
    job.output.folder.delete_all()
    with pytest.raises(Stop):
        job.run(StopAt(4))
    assert job.state() == "partial"
    reporter = Recorder()
    job.run(reporter)
    assert reporter.messages == ["Resumed at step 4 of 6."] and job.output.digest() == expected


@pytest.mark.parametrize("moment", ["_error", "commit", "validation_losses"])
def test_ctrl_c_at_any_moment_checkpoints_and_loses_nothing(finished, monkeypatch, moment):
    job = finished.pipeline("runtime.checkpoint_seconds=9999", "runtime.micro_batch=4").jobs(Stage.ROLLOUT)[0]
    expected, original, calls = job.output.digest(), getattr(Replay, moment), itertools.count()
    job.output.folder.delete_all()

    def interrupting(*arguments):
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
            wait_for(stop_requested)
        return original(*arguments)

    monkeypatch.setattr(Replay, moment, interrupting)
    with pytest.raises(KeyboardInterrupt):
        job.run(Recorder())
    assert job.checkpoints.step() == {"_error": 2, "commit": 2, "validation_losses": 6}[moment]
    job.run(Recorder())
    assert job.output.digest() == expected


def test_tensorboard_reads_the_metrics(finished_once):
    job = finished_once.pipeline().jobs(Stage.PRETRAIN)[0]
    events = EventAccumulator(str(finished_once.folder / "work/tensorboard" / job.place)).Reload()
    assert [event.step for event in events.Scalars("loss/training")] == [1, 2, 3, 4, 5, 6]
    curve = json.loads(job.output.read("curve.json"))
    assert [event.value for event in events.Scalars("loss/validation")] == pytest.approx([row[2] for row in curve])


def relative_error(job, expected):
    """Of a finished job's weights, as a share of how far the `expected` ones moved from the job's start."""
    start, found = (safetensors.torch.load(one.output.read("model.safetensors")) for one in (job.previous, job))
    learned = [
        name for name, value in expected.items() if name.startswith("network.") and value.is_floating_point()
    ]
    apart, moved = (sum((one[name] - expected[name]).square().sum() for name in learned) for one in (found, start))
    return float(apart / moved) ** 0.5


def test_a_training_goes_on_from_a_replay_buffer_too_large_to_store(finished):
    job = finished.pipeline(EVERY_STEP, "runtime.replay_checkpoint_gb=1.0e-9").jobs(Stage.ROLLOUT)[0]
    job.output.folder.delete_all()
    with pytest.raises(Stop):
        job.run(StopAt(4))
    assert job.run(reporter := Recorder()) and "not a bit-exact resume" in reporter.messages[0]


def replay_of(project, stores_states=True):
    pipeline = project.pipeline("forecaster.rollout.buffer=1")
    model = load_forecaster(trainings_of(pipeline)[Stage.FINETUNE].output, pipeline.config.runtime)
    (series := pipeline.recipe.experiment.real(pipeline.periods.train)).hold()
    return Replay(model, Samples([series], 1), series, pipeline.config.forecaster.rollout, stores_states)


@pytest.mark.parametrize("broken", [False, True])
def test_a_regenerated_buffer_holds_the_states_that_were_not_stored(finished_once, monkeypatch, broken):
    """The weights stand still here, so the states must be the same. A broken buffer shows that this can fail."""
    first, second = (replay_of(finished_once, stores_states=False) for _ in range(2))
    for load in list(first.loads(Draw([0, 1], list(np.random.default_rng(step).spawn(2))) for step in range(2))):
        first.losses(load(), first.model)
        first.commit(True)
    if broken:
        one_short = objectives.rollout
        monkeypatch.setattr(objectives, "rollout", lambda *arguments: list(one_short(*arguments))[:-1])
    second.restore(first.state(), [0, 1], Recorder())
    assert [one.steps for one, _ in second.buffers.values()] == [2, 2]
    apart = (
        abs(state - first.buffers[place][1]) / first.model.scale[:3] for place, (_, state) in second.buffers.items()
    )
    assert (max(one.nan_to_num().max() for one in apart) > 1e-3) == broken


@pytest.mark.parametrize("change", ["runtime={micro_batch: 1, micro_tiles: 1}", "runtime.memory_gb=0"])
@pytest.mark.parametrize("stage", [Stage.SUPERRES, Stage.ROLLOUT])
def test_accumulating_and_streaming_learn_the_same(finished, stage, change):
    job = finished.pipeline(change).jobs(stage)[2 if stage == Stage.SUPERRES else 0]
    expected = safetensors.torch.load(job.output.read("model.safetensors"))
    job.output.folder.delete_all()
    assert job.run(Recorder())
    tolerance = 0 if "memory" in change else 2e-4
    weights = safetensors.torch.load(job.output.read("model.safetensors"))
    torch.testing.assert_close(weights, expected, atol=tolerance, rtol=0)
    assert stage == Stage.SUPERRES or relative_error(job, expected) < 0.01


def test_no_sample_spans_a_gap_and_slots_keep_to_their_partitions():
    january, march = np.array([0, 6, 12, 24, 30]), np.arange(1416, 1440, 6)
    samples = Samples([Series(None, [], january), Series(None, [], march)], partitions=2)
    random = np.random.default_rng(0)
    drawn = [{samples.draw(slot, random) for _ in range(60)} for slot in range(3)]
    assert drawn[0] == drawn[2] == {(0, 0), (0, 6), (0, 24)}
    assert drawn[1] == {(1, 1416), (1, 1422), (1, 1428)}


def test_replay_weighs_the_kth_lead_by_one_over_k_and_replaces_at_the_horizon(finished_once, monkeypatch):
    model = (replay := replay_of(finished_once)).model
    monkeypatch.setattr(replay, "_error", lambda prediction, target: torch.ones(len(target)))
    weights, starts = [], []
    for load in list(replay.loads(Draw([0], [np.random.default_rng([1, step])]) for step in range(6))):
        weights.append(replay.losses(load(), model).item())
        replay.commit(True)
        starts += [trajectory.start for trajectory, _ in replay.buffers.values()]
        assert not any(state.requires_grad for _, state in replay.buffers.values())
    assert weights == pytest.approx([1, 1 / 2, 1 / 3] * 2)
    assert starts[0] == starts[1] != starts[2] == starts[3]
