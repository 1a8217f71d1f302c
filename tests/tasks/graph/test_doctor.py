import pytest
import tiny
import torch

from baguan.flows.launch.pipeline import ManagedPipeline
from baguan.storage.errors import BaguanError
from baguan.tasks.config.loading import load_config
from baguan.tasks.graph.doctor import Doctor
from baguan.tasks.graph.plan import plan_of
from baguan.tasks.training.objectives import Replay


@pytest.fixture
def project(tmp_path):
    return tiny.Project.create(tmp_path)


def examined(project, *changes):
    doctor = Doctor(ManagedPipeline(project.pipeline(*changes).config, read_only=True), ManagedPipeline, 2)
    assert {role: one.archive.grid for role, one in doctor.trial.ingests.items()}["coarse"] == tiny.COARSE
    return {one.task: one for one in doctor.examine(tiny.Recorder())}


def test_every_stage_is_tried_without_data_and_nothing_stays(project):
    ssd = f"runtime={{memory_gb: 0, micro_batch: 2, ssd: {{path: {project.folder / 'ssd'}}}}}"
    found = examined(project, tiny.ENSEMBLE, "superres.trunk_steps=9", "boundary.width=1", ssd)
    trainings = ["superres trunk", "superres z_500", "pretrain", "finetune", "rollout", "ensemble"]
    assert list(found) == [*trainings[:2], "synthesis", *trainings[2:], "evaluate"]
    assert all(found[name].seconds > 0 and 0 <= found[name].waiting < 1 for name in trainings)
    assert found["finetune"].work == "a step of 2" and found["finetune"].host_bytes > 1e8
    # Six steps of four samples are twelve of the trial's.
    assert found["finetune"].hours == pytest.approx(12 * found["finetune"].seconds / 3600)
    assert not list(project.folder.glob("work/*")) and not list(project.folder.glob("ssd/*"))


def test_the_baguan_recipe_is_tried_too(project):
    changes = ("recipe=baguan", "statics=[]", "forecaster.network.patch=2", "baguan.downstream=[regional]")
    found = examined(project, *changes)
    assert {"pretrain", "rollout 24h", "downstream regional", "evaluate"} <= set(found)


def test_a_stage_that_would_fail_is_named_with_the_cure(project, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Replay, "losses", out_of_memory)
    with pytest.raises(BaguanError, match=r"rollout failed in the trial\. The GPU is out of memory\. Lower"):
        examined(project)
    assert not list(project.folder.glob("work/*"))


def test_a_network_that_no_cpu_can_train_is_refused_before_any_field_is_made(tmp_path):
    pipeline = ManagedPipeline(load_config("paper", [f"root={tmp_path}", "runtime.device=cpu"]), read_only=True)
    with pytest.raises(BaguanError, match="no GPU here"):
        next(Doctor(pipeline, ManagedPipeline, 2).examine(tiny.Recorder()))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_tries_the_ranks(project):
    done = tiny.baguan("doctor", project.config, "--steps", 2, "--set", "runtime.ranks=2")
    assert done.returncode == 0, done.stderr
    assert "SIMULATED" in done.stdout and done.stdout.count("a step of 4 on 2 ranks") == 3


def test_plan_gives_the_hours_of_the_stages_that_are_left(finished):
    hours = plan_of(finished.pipeline("forecaster.rollout.steps=100"))["estimates"]["hours"]
    assert list(hours) == ["rollout", "evaluate"] and all(one["cpu"] > 0 < one["gpu"] for one in hours.values())
    longer = plan_of(finished.pipeline("forecaster.rollout.steps=300"))["estimates"]["hours"]
    assert longer["rollout"]["cpu"] == pytest.approx(3 * hours["rollout"]["cpu"])
