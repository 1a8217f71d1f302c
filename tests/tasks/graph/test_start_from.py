import pytest
import safetensors.torch
import torch
from tiny import COARSE, FINE, PERIODS, VARIABLES, Recorder, simulated_dataset, trainings_of

from baguan.storage.errors import BaguanError
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.upkeep import Cleaning
from baguan.tasks.model.files import load_forecaster
from baguan.tasks.model.rollout import read_history, rollout
from baguan.tasks.superres import synthesis

LATER = "periods={train: 2024-02-01/2024-02-05, validation: 2024-02-06/2024-02-08}"
STILL = "forecaster.finetune={learning_rate: 1.0e-12, final_learning_rate: 0, weight_decay: 0}"


@pytest.fixture
def project(finished):
    for role, grid in (("fine", FINE), ("coarse", COARSE)):
        later = simulated_dataset(grid, ["2024-02-01/2024-02-08"], like_era5=role == "coarse")
        later.to_netcdf(finished.folder / role / "later.nc")
    return finished


@pytest.fixture
def resolved(monkeypatch):
    """The channels that were super-resolved."""
    made, original = set(), synthesis.super_resolve
    monkeypatch.setattr(
        synthesis, "super_resolve", lambda job, *rest: made.add(job.channel.name) or original(job, *rest)
    )
    return made


def weights(path):
    return safetensors.torch.load_file(path)


def test_new_years_retrain_only_the_forecaster_and_no_ancestors_dates_are_scored(project):
    parent = project.output("forecaster")
    changes = [f"start_from={parent}", LATER]
    worked = project.run(*changes, until=Stage.EVALUATE)
    assert [name for name in worked if not name.startswith(("ingest", "evaluate"))] == ["finetune", "rollout"]
    child = project.output("forecaster", *changes)
    for name in ("mean", "std", "scale"):
        assert torch.equal(weights(child)[name], weights(parent)[name])
    assert project.output("synthetic", *changes) == project.output("synthetic")
    Cleaning(project.pipeline(*changes)).remove()
    assert parent.exists() and project.run(*changes, until=Stage.EVALUATE) == []
    grandchild = [f"start_from={child.parent}", LATER, "periods.test=2024-01-09/2024-01-19"]
    with pytest.raises(BaguanError, match=r"trained on 2024-01-09T00/2024-01-10T23.*periods\.test"):
        project.run(*grandchild)
    assert project.run(*grandchild, until=Stage.ROLLOUT)[-2:] == ["finetune", "rollout"]


def test_under_another_root_the_synthetic_data_is_copied_and_not_made_again(project, tmp_path, resolved):
    changes = [f"start_from={project.output('forecaster')}", LATER, f"root={tmp_path}/elsewhere", STILL]
    worked = project.run(*changes, until=Stage.FINETUNE)
    assert not resolved and not [name for name in worked if name.startswith(("statistics", "superres"))]
    ours, theirs = trainings_of(project.pipeline(*changes))["finetune"], weights(project.output("forecaster"))
    learned = {name: value for name, value in theirs.items() if "seen" not in name}
    torch.testing.assert_close(
        {name: weights(ours.output.folder.locate("model.safetensors"))[name] for name in learned}, learned
    )


@pytest.mark.parametrize("recipe", ["baguanhr", "baguan"])
def test_a_new_variable_is_added_to_what_the_model_knows(project, resolved, recipe):
    own = ["recipe=baguan", "statics=[]", "baguan={leads: 6, decoder: {width: 8, heads: 2}}"] * (recipe == "baguan")
    project.run(*own, until=Stage.ROLLOUT)
    for role, grid in (("fine", FINE), ("coarse", COARSE)):
        dates = [period for name, (period,) in PERIODS.items() if (role, name) != ("fine", "synthetic")]
        simulated_dataset(grid, dates, ["u_850"], role == "coarse").to_netcdf(project.folder / role / "wind.nc")
    changes = [
        *own,
        f"start_from={project.output('forecaster', *own)}",
        f"variables=[u_850, {', '.join(VARIABLES)}]",
        STILL,
    ]
    worked = [
        name for name in project.run(*changes, until=Stage.EVALUATE) if name.startswith(("statistics", "superres"))
    ]
    assert worked == ["statistics u_850", *["superres u_850"] * (recipe == "baguanhr")]
    assert resolved == ({"u_850"} if recipe == "baguanhr" else set())

    def change_in_6_hours(pipeline, job):
        series = pipeline.recipe.experiment.real(pipeline.periods.test)
        model, start = load_forecaster(job.output, pipeline.config.runtime), series.times[1:2]
        initial, (state,) = series.read(start), rollout(model, read_history(series.read, start, model), start, 1)
        return {
            c.name: (state[0, i] - torch.from_numpy(initial[0, i])).nan_to_num()
            for i, c in enumerate(series.channels)
        }

    parent, child = project.pipeline(*own), project.pipeline(*changes)
    before, after = (
        change_in_6_hours(parent, parent.recipe.final),
        change_in_6_hours(child, child.jobs(Stage.FINETUNE)[0]),
    )
    assert after["u_850"].abs().max() < 1e-6
    for name in ("z_500", "t2m"):
        assert torch.corrcoef(torch.stack([before[name].flatten(), after[name].flatten()]))[0, 1] > 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("variables=[t2m]", "has sst, tp6h, z_500. Variables can be added"),
        ("statics=[lsm]", r"statics \[lsm, z_surface\]"),
        ("fine.area=60/-20/40/20", "another grid"),
        ("start_from={folder}/fine", "no finished model"),
        ("start_from={folder}/fine/test.nc", "no finished model"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(finished, change, message):
    with pytest.raises(BaguanError, match=message):
        changes = (f"start_from={finished.output('forecaster')}", change.format(folder=finished.folder))
        finished.pipeline(*changes).check(None, Recorder())
