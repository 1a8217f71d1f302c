import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import Recorder, trainings_of

from baguan.storage.archive import Archive
from baguan.storage.periods import Period
from baguan.tasks.core.settings import SsdSettings
from baguan.tasks.core.stages import Stage
from baguan.tasks.statistics.fortnights import Fortnights
from baguan.tasks.training.prefetch import Prefetcher
from baguan.tasks.training.ranks import Ranks
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.tiers import stage_on_ssd

STATE_BYTES, STATES = 4 * 4 * 11 * 16, 40 + 28


def retrain(project, stage, *changes):
    job = trainings_of(project.pipeline("runtime.memory_gb=0", *changes))[stage]
    for folder in (job.output.folder, job.root / "tensorboard"):
        folder.delete_all()
    job.run(Recorder())
    return job


def ssd(folder, states):
    return f"runtime.ssd={{path: {folder}, gb: {(states + 0.5) * STATE_BYTES / 1e9:.12f}}}"


@pytest.mark.parametrize("stage", [Stage.FINETUNE, Stage.ROLLOUT])
def test_results_do_not_depend_on_the_tier_or_on_its_damage(finished, tmp_path, stage):
    expected = trainings_of(finished.pipeline())[stage].output.digest()
    assert retrain(finished, stage, "runtime.prefetch_gb=0").output.digest() == expected
    assert retrain(finished, stage, ssd(tmp_path, STATES)).output.digest() == expected
    copies = sorted(tmp_path.glob("baguan-states/*/*"))
    assert len(copies) == STATES
    for index, copy in enumerate(copies):
        content = copy.read_bytes()
        [copy.unlink, lambda: copy.write_bytes(content[:99]), lambda: copy.write_bytes(content[::-1])][index % 3]()  # noqa: B023
    assert retrain(finished, stage, ssd(tmp_path, STATES)).output.digest() == expected


def test_a_small_ssd_takes_00_and_12_utc_first_and_keeps_to_its_budget(finished, tmp_path, monkeypatch):
    retrain(finished, Stage.FINETUNE, ssd(tmp_path, STATES))
    hours, original = set(), Archive.read

    def noted(archive, channel, times, *out):
        if threading.current_thread().name.startswith("prefetch"):
            hours.update(np.asarray(times) % 24)
        return original(archive, channel, times, *out)

    monkeypatch.setattr(Archive, "read", noted)
    job = retrain(finished, Stage.FINETUNE, ssd(tmp_path, STATES / 2))
    assert hours == {6, 18} and len(list(tmp_path.glob("baguan-states/*/*"))) == STATES / 2
    events = EventAccumulator(str(finished.folder / "work/tensorboard" / job.place)).Reload()
    assert len(events.Scalars("seconds/waiting for data")) == 6 and 0 < events.Scalars("SSD hit rate")[0].value < 1


def test_a_stale_copy_is_never_used(finished, tmp_path):
    retrain(finished, Stage.PRETRAIN, ssd(tmp_path, STATES))
    finished.edit("fine/train.nc", lambda dataset: dataset.assign(t2m=dataset.t2m[::-1].variable))
    finished.run(until=Stage.PRETRAIN)
    expected = trainings_of(finished.pipeline())[Stage.PRETRAIN].output.digest()
    assert retrain(finished, Stage.PRETRAIN, ssd(tmp_path, STATES)).output.digest() == expected


def test_samples_are_reused_only_when_asked_and_while_reading_lags(finished, monkeypatch):
    reads, original = [], Samples.read

    def slow(*arguments):
        if len(reads) > 1:
            time.sleep(2)
        reads.append(1)
        return original(*arguments)

    monkeypatch.setattr(Samples, "read", slow)
    one_ahead = f"runtime.prefetch_gb={12.5 * STATE_BYTES / 1e9:.12f}"
    job = retrain(finished, Stage.PRETRAIN, "forecaster.reuse_samples=true", one_ahead)
    assert len(reads) < 2 * 6 and job.place != trainings_of(finished.pipeline())[Stage.PRETRAIN].place


def test_prefetching_keeps_the_order_and_its_bound():
    planned = []
    prefetcher = Prefetcher((planned.append(n) or (lambda n=n: n) for n in range(9)), depth=3)
    for n in range(9):
        assert len(planned) == min(n + 3, 9) and prefetcher.take() == n


def test_two_week_means_are_served_from_the_ssd(finished_once, tmp_path):
    statistics = finished_once.pipeline().recipe.statistics
    analyses = statistics.experiment.real(Period.parse(["2024-01-01/2024-01-16"]))
    means = Fortnights.of(statistics, analyses)
    expected = means.read(means.times)
    means.ssd = stage_on_ssd(
        [means], SsdSettings(path=str(tmp_path), gb=1), means.archive.folder, Ranks(), Recorder()
    )
    np.testing.assert_array_equal(means.read(means.times), expected)
    assert (means.ssd.hits, means.ssd.misses) == (len(means), 0) and len(means) > 1


@pytest.mark.parametrize(
    ("root_format", "temporary_format", "place"),
    [("ext4", "ext4", "project/work"), ("lustre", "xfs", "temporary"), ("nfs4", "tmpfs", None)],
)
def test_by_default_it_takes_half_the_room_of_a_local_disk(
    finished, monkeypatch, root_format, temporary_format, place
):
    (temporary := finished.folder.parent / "temporary").mkdir()
    mounts = {"/": "ext4", str(finished.folder): root_format, str(temporary): temporary_format}
    partitions = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: partitions)
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=21 * STATE_BYTES))
    expected = trainings_of(finished.pipeline())[Stage.PRETRAIN].output.digest("model.safetensors")
    assert retrain(finished, Stage.PRETRAIN, "runtime.ssd={}").output.digest("model.safetensors") == expected
    copies = list(finished.folder.parent.glob("**/baguan-states*/node-0/*"))
    assert [copy.parents[2] for copy in copies] == ([finished.folder.parent / place] * 10 if place else [])
    assert all(copy.parents[1].stat().st_mode & 0o077 == 0 for copy in copies)
