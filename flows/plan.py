"""What a run would do and need: `baguan plan`, and the checks before a run's first long step."""

import shutil
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from baguan.flows.checks import check_operability, check_pipeline
from baguan.flows.estimates import Estimates
from baguan.flows.pipeline import Pipeline
from baguan.flows.reasons import reason_for
from baguan.storage.errors import BaguanError, Unfinished
from baguan.tasks.experiment import choose_device
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage

# Estimates of disk space are good to about 30%, so only a need that is beyond doubt stops a run.
_CERTAIN_SHARE = 0.7


def plan_of(pipeline: Pipeline) -> dict[str, Any]:
    check_operability(pipeline, Reporter())
    states = {job: job.state() for stage in Stage if not pipeline.obstacle(stage) for job in pipeline.jobs(stage)}
    unfinished = [job for job, state in states.items() if state != "done"]
    reasons = {job: reason_for(job, pipeline.config, pipeline.uses) for job in unfinished}
    return {
        "tasks": [
            {"stage": job.stage.value, "name": job.name, "state": state, "reason": reasons.get(job)}
            for job, state in states.items()
        ],
        "outputs": pipeline.outputs(),
        "estimates": Estimates(pipeline).summary(unfinished),
    }


def preflight(pipeline: Pipeline, stages: list[Stage], reporter: Reporter) -> None:
    """Raise now for what would otherwise stop these stages later: data, credentials, devices, disk space."""
    if Stage.INGEST not in stages and (
        job := next((j for j in pipeline.jobs(Stage.INGEST) if j.state() != "done"), None)
    ):
        raise Unfinished(job.name)
    check_pipeline(pipeline, stages[-1], reporter)
    unfinished = [job for stage in stages for job in pipeline.jobs(stage) if job.state() == "pending"]
    needs, runtime = (
        Estimates(pipeline, trains=stages[-1] not in (Stage.INGEST, Stage.STATISTICS)).summary(unfinished),
        pipeline.config.runtime,
    )
    places = {"scratch": (pipeline.scratch, needs["disk_bytes"]["scratch"] if Stage.INGEST in stages else 0)}
    if pipeline.root.is_local:
        places["root"] = (Path(pipeline.root.url), needs["root_bytes_to_write"])
    for key, (path, needed) in places.items():
        free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
        problem = f"The run will write about {decimal(needed)} to {path}, where {decimal(free)} are free."
        if runtime.check_disk and _CERTAIN_SHARE * needed > free:
            raise BaguanError(
                f"{problem} Make room, move `{key}`, shorten `periods`, or set `runtime.check_disk: false`."
            )
        if needed > free:
            reporter.warn(problem)
    if needs["gpu_memory_bytes"]:
        _check_device(choose_device(runtime), needs, reporter)


def _check_device(device: torch.device, needs: dict[str, Any], reporter: Reporter) -> None:
    if device.type == "cpu":
        if needs["gpu_hours"] > 1:
            reporter.warn(f"PyTorch sees no GPU, and this run needs about {needs['gpu_hours']:.0f} GPU-hours.")
    elif (memory := torch.cuda.get_device_properties(device).total_memory) < needs["gpu_memory_bytes"]:
        reporter.warn(
            f"The run needs about {decimal(needs['gpu_memory_bytes'])} of GPU memory, and the GPU has "
            f"{decimal(memory)}. Lower `runtime.micro_batch` or `micro_tiles`, or set `runtime.recompute`."
        )
