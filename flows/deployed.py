"""The flows that deployments start. Their docstrings are the forms that the UI shows.

A worker imports this module just to look at a flow, so each imports what it needs when it runs.
"""

import datetime as dt
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from prefect import Flow, flow, get_client, get_run_logger
from prefect.runtime import flow_run

from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage, stages_until

if TYPE_CHECKING:
    from baguan.flows.run import PipelineRun


class _Log(Reporter):
    def info(self, message: str) -> None:
        get_run_logger().info(message)

    def warn(self, message: str) -> None:
        get_run_logger().warning(message)


def _run_name(name: str = "") -> str:
    what = str(flow_run.flow_name).removeprefix("baguan-")
    return f"{name or Path(flow_run.parameters['config']).stem} {what} {dt.datetime.now(dt.UTC):%Y-%m-%d %H:%M}"


def _opened(config: str, changes: list[str] | None) -> "PipelineRun":
    from baguan.flows.cli.terminal import Terminal
    from baguan.flows.launch.pipeline import ManagedPipeline
    from baguan.flows.run import PipelineRun
    from baguan.tasks.config.loading import load_config

    loaded = load_config(config, changes or ())
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(UUID(flow_run.id), _run_name(loaded.name))
    return PipelineRun(ManagedPipeline(loaded), Terminal())


def _run_stages(config: str, changes: list[str] | None, stages: list[Stage]) -> None:
    from baguan.tasks.graph.plan import preflight

    run = _opened(config, changes)
    preflight(run.pipeline, stages, _Log())
    run.stages(stages)


@flow(name="baguan-pipeline", flow_run_name=_run_name, persist_result=False)
def pipeline(config: str, until: Stage = Stage.REPORT, changes: list[str] | None = None) -> None:
    """From raw analyses to a trained forecaster and its report. What is done is kept.

    Args:
        config: The YAML file's path on the worker, or a preset's name.
        until: The last stage to run.
        changes: Settings to change, each such as superres.steps=100.
    """
    _run_stages(config, changes, stages_until(until))


def _stage_flow(stage: Stage) -> Flow[..., Any]:
    def one_stage(config: str, changes: list[str] | None = None) -> None:
        """One stage.

        Args:
            config: The YAML file's path on the worker, or a preset's name.
            changes: Settings to change, each such as superres.steps=100.
        """
        _run_stages(config, changes, [stage])

    one_stage.__name__ = one_stage.__qualname__ = stage.value
    description = f"The {stage} stage alone. The stages that it follows must be done."
    return flow(name=f"baguan-{stage}", description=description, flow_run_name=_run_name, persist_result=False)(
        one_stage
    )


globals().update({stage.value: _stage_flow(stage) for stage in Stage})


@flow(name="baguan-refresh", flow_run_name=_run_name, persist_result=False)
def refresh(config: str, changes: list[str] | None = None) -> None:
    """Forecast with the promoted model, bring the archives up to date, and score earlier forecasts. No training.

    Args:
        config: The YAML file's path on the worker, or a preset's name.
        changes: Settings to change, each such as refresh.since=2026-01.
    """
    _opened(config, changes).refresh()


@flow(name="baguan-forecast", flow_run_name=_run_name, persist_result=False)
def forecast(
    config: str,
    init: dt.datetime | None = None,
    lead_hours: int = 72,
    out: str | None = None,
    changes: list[str] | None = None,
) -> None:
    """One forecast, with the promoted model or else the config's finished one.

    Args:
        config: The YAML file's path on the worker, or a preset's name.
        init: The start, in UTC unless it says otherwise. By default the newest analysis, unless that is stale.
        lead_hours: How far ahead, a multiple of 6.
        out: The absolute path of a .nc, .grib2 or .zarr. By default a file in `forecasts` under the root.
        changes: Settings to change, each such as superres.steps=100.
    """
    from baguan.tasks.graph.forecast import deliver_forecast

    start = init and (init.astimezone(dt.UTC) if init.tzinfo else init).replace(tzinfo=None).isoformat()
    where = deliver_forecast(_opened(config, changes).pipeline, start or "latest", f"{lead_hours}h", out, _Log())
    get_run_logger().info(f"The forecast is at {where}.")
