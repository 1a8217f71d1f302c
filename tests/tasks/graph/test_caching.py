import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from tiny import FINE, Project, simulated_dataset

from baguan.storage.archive import Archive
from baguan.storage.errors import BaguanError, DamagedData
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.plan import plan_of

AFTER_ROLLOUT = ["evaluate forecaster", "evaluate scorecard", "report"]


def warmer(dataset):
    return dataset.assign(t2m=dataset.t2m + np.float32(1))


def states(project, *changes):
    return {task["name"]: task["state"] for task in plan_of(project.pipeline(*changes))["tasks"]}


def test_a_second_run_does_nothing_even_in_another_place(finished):
    assert set(states(finished).values()) == {"done"}
    assert finished.run("runtime.micro_batch=2", "variables=[TP6H, z_500, sst, t2m]") == []


def test_a_rollout_setting_reruns_only_rollout_and_what_follows(finished):
    change = "forecaster.rollout.horizon=2"
    assert [name for name, state in states(finished, change).items() if state != "done"] == [
        "rollout",
        *AFTER_ROLLOUT,
    ]
    assert finished.run(change) == ["rollout", *AFTER_ROLLOUT]
    assert finished.run() == []


def test_one_variables_settings_retrain_and_resynthesise_only_that_one(finished, monkeypatch):
    from baguan.tasks.superres import synthesis

    made, original = set(), synthesis.super_resolve
    monkeypatch.setattr(synthesis, "super_resolve", lambda job, *rest: made.add(job.name) or original(job, *rest))
    worked = finished.run("superres.overrides.t2m.steps=7")
    assert worked[:5] == ["superres t2m", "synthesis 2022", "synthesis 2023", "finetune", "rollout"]
    assert made == {"superres t2m"} and "evaluate pretrain" not in worked
    assert finished.run() == []


@pytest.mark.parametrize(
    "name", ["statistics sst", "superres t2m", "pretrain", "rollout", "evaluate bicubic", "report"]
)
def test_a_deleted_output_is_rebuilt_and_nothing_else(finished, name):
    pipeline = finished.pipeline()
    (job,) = [job for stage in Stage for job in pipeline.jobs(stage) if job.name == name]
    Path(job.output.folder.locate(next(iter(job.output.manifest()["files"])))).unlink()
    assert states(finished)[name] == "pending"
    assert finished.run() == [name]


@pytest.mark.parametrize(
    ("archive", "part", "expected"),
    [
        ("fine", ".", ["ingest fine statics", "ingest fine 2024"]),
        ("fine", "t2m", ["ingest fine 2024"]),
        ("coarse", "z/c", ["ingest coarse 2022", "ingest coarse 2023", "ingest coarse 2024"]),
        ("synthetic", "..", ["synthesis 2022", "synthesis 2023"]),
    ],
)
def test_a_deleted_archive_is_rebuilt_and_nothing_else(finished, archive, part, expected):
    store = finished.output(archive)
    before = xr.open_zarr(store, chunks=None).isel(time=slice(-28, None)).load()
    shutil.rmtree((store / part).resolve())
    assert finished.run() == expected
    xr.testing.assert_identical(xr.open_zarr(store, chunks=None).isel(time=slice(-28, None)), before)


def test_a_damaged_shard_stops_its_reader_and_the_next_run_mends_it(finished):
    shard = next(path for path in (finished.output("fine") / "t2m/c").rglob("*") if path.is_file())
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DamagedData):
        finished.run("forecaster.rollout.steps=2")
    assert finished.run() == ["ingest fine 2024"]


def test_a_file_saved_again_with_the_same_values_reruns_only_its_ingest(finished):
    finished.edit("fine/train.nc", lambda dataset: dataset.assign_attrs(history="saved again"))
    assert finished.run() == ["ingest fine 2024"]


def test_a_changed_file_reruns_what_reads_it(finished):
    finished.edit("coarse/synthetic.nc", warmer)
    worked = finished.run()
    assert worked[:6] == [
        "ingest coarse 2022",
        "ingest coarse 2023",
        "synthesis 2022",
        "synthesis 2023",
        "finetune",
        "rollout",
    ]


def test_new_dates_invalidate_nothing(finished):
    simulated_dataset(FINE, ["2024-01-20/2024-01-21"]).to_netcdf(finished.folder / "fine/later.nc")
    assert finished.run("coarse=null", "periods.test=2024-01-15/2024-01-21", until=Stage.INGEST) == [
        "ingest fine 2024"
    ]
    assert finished.run() == []


def test_the_raw_files_are_not_needed_once_ingested(finished):
    shutil.rmtree(finished.folder / "fine")
    shutil.rmtree(finished.folder / "coarse")
    assert finished.run("forecaster.rollout.steps=2") == ["rollout", *AFTER_ROLLOUT]


def test_nothing_learned_sees_validation_or_test_data(finished):
    """With `keep: last`, so that validation does not even choose among the weights."""
    last = [
        f"{part}.keep=last"
        for part in ("superres", "forecaster.pretrain", "forecaster.finetune", "forecaster.rollout")
    ]

    def learned():
        finished.run(*last, until=Stage.ROLLOUT)
        pipeline = finished.pipeline(*last)
        models = [*pipeline.recipe.superres, *pipeline.recipe.trainings]
        statistics = [job.output.digest() for job in pipeline.recipe.statistics.jobs]
        return statistics, [job.output.digest("model.safetensors") for job in models]

    before = learned()
    for role in ("fine", "coarse"):
        for period in ("validation", "test"):
            finished.edit(f"{role}/{period}.nc", warmer)
    assert learned() == before
    finished.edit("fine/train.nc", warmer)
    assert set(learned()[1]).isdisjoint(before[1])


def test_no_training_reads_the_test_period(finished):
    finished.edit("fine/test.nc", warmer)
    assert [name for name in finished.run() if not name.startswith(("evaluate", "report"))] == ["ingest fine 2024"]


def test_unchanged_synthetic_fields_share_their_bytes_and_damage_to_them_is_mended(finished):
    change = "superres.overrides.t2m.steps=7"
    finished.run(change, until=Stage.SYNTHESIS)
    old, new = (finished.output("synthetic", *own) for own in ((), (change,)))
    shards = {name: next(p for p in (new / name / "c").rglob("*") if p.is_file()) for name in ("t2m", "sst")}
    assert [path.samefile(old / path.relative_to(new)) for path in shards.values()] == [False, True]
    expected = xr.open_zarr(new).sst.sel(time="2023-01-01").load()
    with shards["sst"].open("r+b") as file:
        file.write(bytes(64))
    for _ in range(2):  # Each archive learns of it by reading.
        with pytest.raises(DamagedData):
            finished.run(change, until=Stage.FINETUNE)
    finished.run(change, until=Stage.FINETUNE)
    xr.testing.assert_equal(xr.open_zarr(new).sst.sel(time="2023-01-01"), expected)


def test_synthesis_reads_each_coarse_field_once(finished, monkeypatch):
    shutil.rmtree(finished.output("synthetic").parent)
    reads, original = [], Archive.read

    def counted(archive, channel, times, *out):
        reads.extend((channel.name, time) for time in times if not channel.variable.static)
        return original(archive, channel, times, *out)

    monkeypatch.setattr(Archive, "read", counted)
    finished.run()
    assert len(reads) == len(set(reads)) == 4 * 28


def test_gaps_are_listed_and_can_be_accepted(tmp_path):
    project = Project.create(tmp_path)
    project.edit("fine/train.nc", lambda dataset: dataset.drop_isel(time=[5, 6]))
    project.edit("fine/test.nc", lambda dataset: dataset.where(dataset.time != dataset.time[4]))
    with pytest.raises(BaguanError, match=r"no t2m at 2 times: 2024-01-02T06/2024-01-02T12(.|\n)*allow_gaps"):
        project.run()
    assert project.run("fine.allow_gaps=true")[-1] == "report"
    assert project.run("fine.allow_gaps=true") == []


def test_a_region_without_values_over_the_sea(tmp_path):
    project = Project.create(tmp_path)
    land = xr.load_dataset(tmp_path / "fine/static.nc").lsm == 1
    for path in tmp_path.glob("*/*.nc"):
        if path.name != "static.nc":
            project.edit(path, lambda data: data.where(land.reindex_like(data, method="nearest")))
    changes = ("variables=[t2m]", "statics=[]")
    project.run(*changes)
    synthetic = xr.open_zarr(project.output("synthetic", *changes), chunks=None)
    assert (synthetic.t2m[-1].notnull() == land).all()


def test_a_shared_trunk_is_trained_once_for_all_variables(finished):
    worked = finished.run("superres.trunk_steps=5", until=Stage.SUPERRES)
    assert worked == [f"superres {name}" for name in ("trunk", "z_500", "t2m", "sst", "tp6h")]
    changes = ("superres.trunk_steps=5", "superres.overrides.sst.steps=2")
    assert finished.run(*changes, until=Stage.SUPERRES) == ["superres sst"]


def test_synthetic_fields_are_rounded_as_grib_would_unless_asked_otherwise(finished):
    finished.run("synthesis.precision=exact", until=Stage.SYNTHESIS)
    rounded, exact = (
        xr.open_zarr(finished.output("synthetic", f"synthesis.precision={how}"), chunks=None).z[-1].values
        for how in ("grib", "exact")
    )
    assert 0 < np.abs(rounded - exact).max() <= np.ptp(exact) / 2**16


def test_a_fine_source_alone_trains_a_forecaster(finished):
    worked = finished.run("coarse=null", "periods.synthetic=[]")
    assert worked[:2] == ["finetune", "rollout"] and worked[-1] == "report"
