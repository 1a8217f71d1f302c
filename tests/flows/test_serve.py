"""A real server and worker on loopback, used as an operator uses them."""

import os
import signal
import subprocess
import sys
from importlib import resources
from pathlib import Path

import httpx
import psutil
import pytest
import xarray as xr
from served import Served
from tiny import FINE, Project, baguan, simulated_dataset, wait_for


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(Project.create(tmp_path_factory.mktemp("served")))
    with served.serving("refresh.schedule=null") as served.process:
        yield served


def test_the_pipeline_runs_as_a_deployment_and_shows_itself(served):
    started = served.prefect("deployment", "run", "baguan-pipeline/tiny", "--watch", "--watch-interval", "1")
    assert started.returncode == 0, started.stdout + started.stderr
    assert served.project.run() == []
    assert served.runs(name={"like_": "tiny pipeline 20"})[0]["state_type"] == "COMPLETED"
    shown = {
        name: served.artifacts(f"tiny-{name}")[0]["data"]
        for name in ("coverage", "superres", "scorecard", "rollout-loss", "progress")
    }
    assert "2024-01-01T00/2024-01-19T18" in shown["coverage"] and shown["superres"].count("| done |") == 4
    assert (
        all("data:image/png" in shown[name] for name in ("scorecard", "rollout-loss")) and shown["progress"] == 100
    )


@pytest.mark.slow
def test_the_forecast_deployment_starts_from_the_newest_analysis(served):
    served.project.run()
    assert (
        served.ending(served.start("forecast", lead_hours=12, changes=["operations.max_age_hours=9999999"]))["type"]
        == "COMPLETED"
    )
    forecast = xr.load_dataset(served.project.folder / "work/forecasts/tiny-2024-01-19T18-12h.nc")
    assert [str(time)[:13] for time in forecast.time.values] == ["2024-01-20T00", "2024-01-20T06"]


@pytest.mark.slow
def test_a_stage_alone_names_what_it_follows(served):
    state = served.ending(served.start("finetune", changes=["seed=5"]))
    assert state["type"] == "FAILED" and "`pretrain` has not finished" in state["message"]


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1], ids=["pipeline", "stage"])
def test_cancelling_checkpoints_and_leaves_no_process(served, which):
    before, runs = served.checkpoint, served.training()
    served.post(f"flow_runs/{runs[which]}/set_state", {"state": {"type": "CANCELLING"}})
    assert [served.ending(run)["type"] for run in runs] == ["CANCELLED"] * 2
    wait_for(lambda: not served.run_processes)
    assert served.checkpoint > before


@pytest.mark.slow
def test_a_killed_run_shows_as_crashed_with_its_stage_and_task(served):
    runs = served.training()
    for process in served.run_processes:
        process.kill()
    assert [served.ending(run)["type"] for run in runs] == ["CRASHED"] * 2
    tasks = {"flow_runs": {"id": {"any_": [runs[1]]}}}
    wait_for(lambda: [task["state_type"] for task in served.post("task_runs/filter", tasks)] == ["CRASHED"])


def test_other_sites_cannot_call_the_api(served):
    def status(**headers):
        return httpx.post(f"{served.url}/flows/filter", headers=headers).status_code

    assert status(origin=served.url.removesuffix("/api")) == 200
    assert status(origin="https://example.org") == status(origin="null") == status(host="example.org") == 403
    assert status(origin="http://127.0.0.1:1") == 403
    processes = [psutil.Process(served.process.pid), *psutil.Process(served.process.pid).children(recursive=True)]
    assert {c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.skipif(os.geteuid() != 0 or sys.platform != "linux", reason="only root can act as another user")
def test_other_users_cannot_call_the_api(served):
    client = (
        "import http.client, encodings.idna, os; os.setuid(65534); "
        f"c = http.client.HTTPConnection('127.0.0.1', {served.port}); c.request('GET', '/api/health'); "
        "print(c.getresponse().status)"
    )
    assert subprocess.check_output([sys.executable, "-c", client], text=True) == "403\n"


def test_beyond_loopback_needs_a_password(served):
    result = baguan("serve", served.project.config, "--host", "0.0.0.0", "--port", served.port)
    assert result.returncode == 1 and "PREFECT_SERVER_API_AUTH_STRING" in result.stderr


def test_serving_again_changes_nothing(served):
    def everything():
        listed = {kind: served.post(f"{kind}/filter") for kind in ("deployments", "automations", "work_queues")}
        return {kind: {(one["id"], one.get("version")) for one in found} for kind, found in listed.items()}

    before = everything()
    with served.serving("refresh.schedule=null"):
        assert everything() == before and len(before["deployments"]) == 14 and len(before["automations"]) == 1


def test_a_schedule_fires_a_refresh_that_appends_exactly_the_new_times(served):
    def times():
        fine = served.project.pipeline().ingests["fine"]
        return [set(fine.archive.ledger(channel)) for channel in served.project.pipeline().channels]

    before, new = times(), simulated_dataset(FINE, ["2024-01-20"])
    new.to_netcdf(served.project.folder / "fine/new.nc")
    with served.serving("refresh.schedule=* * * * * */20"):
        done = {"name": {"like_": "tiny refresh"}, "state": {"type": {"any_": ["COMPLETED"]}}}
        assert wait_for(lambda: served.runs(**done))[0]["auto_scheduled"]
        (deployment,) = served.post("deployments/filter", {"flows": {"name": {"any_": ["baguan-refresh"]}}})
        served.post(f"deployments/{deployment['id']}/pause_deployment")
    assert times() == [old | set(new.time.values.astype("M8[h]").astype(int)) for old in before]


def test_prefect_deploy_makes_the_same_deployments_on_a_teams_server(served):
    served.environment["BAGUAN_CONFIG"] = "/absent/team.yaml"
    listed = Path(str(resources.files("baguan.deployments") / "prefect.yaml"))
    result = served.prefect("--no-prompt", "deploy", "--all", "--prefect-file", str(listed))
    assert result.returncode == 0, result.stdout + result.stderr
    made = served.post("deployments/filter", {"deployments": {"name": {"any_": ["default"]}}})
    queues = {one["entrypoint"].rpartition(".")[2]: one["work_queue_name"] for one in made}
    assert len(made) == 14 and (queues["ingest"], queues["refresh"], queues["rollout"]) == ("download",) * 2 + (
        "train",
    )
    for one in made:
        assert one["parameters"]["config"] == "/absent/team.yaml" and not one["pull_steps"]
        assert all(field["description"] for field in one["parameter_openapi_schema"]["properties"].values())
    (refresh,) = [one for one in made if one["schedules"]]
    served.post(f"deployments/{refresh['id']}/pause_deployment")


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_stops_everything(served):
    before = served.checkpoint
    served.training()
    everyone = psutil.Process(served.process.pid).children(recursive=True)
    served.process.send_signal(signal.SIGINT)
    assert served.process.wait(90) == 0 and served.checkpoint > before
    assert not [process for process in everyone if process.is_running() and process.status() != "zombie"]
