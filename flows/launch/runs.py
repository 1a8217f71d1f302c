"""One run of the pipeline from a terminal or from Python, with a Prefect server only if there is work to show."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from baguan.flows.cli.terminal import Terminal
from baguan.tasks.config.schema import Config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage

if TYPE_CHECKING:
    from baguan.tasks.graph.pipeline import Pipeline


def _server_is_configured() -> bool:
    """Prefect takes a second to import, so it is asked only if one of its files may name a server."""
    home = Path(os.getenv("PREFECT_HOME") or "~/.prefect").expanduser()
    files = [os.getenv("PREFECT_PROFILES_PATH") or home / "profiles.toml", ".env", "prefect.toml", "pyproject.toml"]
    if not (os.getenv("PREFECT_API_URL") or any(map(os.path.isfile, files))):
        return False
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def _may_be_done(config: Config, last: Stage) -> bool:
    folder = (
        "archives"
        if last in (Stage.INGEST, Stage.SYNTHESIS)
        else Stage.ROLLOUT
        if last in (Stage.ENSEMBLE, Stage.DOWNSTREAM)
        else last
    )
    return "://" in config.root or Path(config.root, folder).exists()


def run_pipeline(config: Config, stages: list[Stage], redo: Sequence[Stage], terminal: Terminal) -> "Pipeline":
    """Returns once the `stages` are done."""

    # Heavy imports and the checks wait, so that they can use the time in which a server starts.
    @cache
    def checked() -> "Pipeline":
        from baguan.flows.launch.pipeline import ManagedPipeline
        from baguan.tasks.graph.plan import preflight
        from baguan.tasks.graph.redo import revised

        pipeline: Pipeline = ManagedPipeline(config)
        with terminal.working_on("checking"):
            if redo:
                pipeline.check(stages[-1], Reporter())
                pipeline = revised(pipeline, redo, stages)
            preflight(pipeline, stages, terminal)
        return pipeline

    if _may_be_done(config, stages[-1]) and not _server_is_configured() and (pipeline := checked()).is_done(stages):
        with pipeline.in_use():
            for job in (job for stage in stages for job in pipeline.jobs(stage)):
                terminal.finished("Completed" if pipeline.run_job(job, terminal) else "Cached", job.name)
        return pipeline

    from baguan.flows.server.connection import prefect_server

    with prefect_server(checked, config.runtime):
        from baguan.flows.run import PipelineRun

        flow = PipelineRun(checked(), terminal)
        flow.as_flow("pipeline", lambda: flow.stages(stages))
    return flow.pipeline
