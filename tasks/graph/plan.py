"""What a run would do and need: `baguan plan`, and the checks before a run's first long step."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from rich.filesize import decimal

from baguan.storage.errors import BaguanError, Unfinished
from baguan.tasks.config.schema import Config
from baguan.tasks.core.devices import choose_device
from baguan.tasks.core.jobs import Cost, Job
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.downloads import downloads_of
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.graph.rates import NOMINAL_GPU_RATE, timed_rate
from baguan.tasks.graph.reasons import other_code, reason_for
from baguan.tasks.graph.stages.ingest import check_operability

# Estimates of disk space are good to about 30%, so only a need that is beyond doubt stops a run.
_CERTAIN_SHARE = 0.7
_PROCESS_BYTES = 1e9


def estimates(costs: Mapping[Job, Cost], unfinished: Collection[Job]) -> dict[str, Any]:
    """What is kept counts all jobs; the rest, only the `unfinished` among them."""

    def most(name: str) -> int:
        return round(max((getattr(costs[job], name) for job in unfinished), default=0))

    def total(name: str) -> int:
        return round(sum(getattr(costs[job], name) for job in unfinished))

    kept, scratch = round(sum(cost.kept for cost in costs.values())), max(most("scratch"), total("kept_raw"))
    return {
        "transfer_bytes": total("transfer"),
        "disk_bytes": {"root": kept, "scratch": scratch, "ssd": most("ssd")},
        "root_bytes_to_write": total("kept") + most("checkpoints"),
        "host_memory_bytes": round(_PROCESS_BYTES + most("host_memory")),
        "replay_bytes_a_node": most("node_memory"),
        "gpu_memory_bytes": most("gpu_memory"),
        "gpu_hours": round(total("flops") / NOMINAL_GPU_RATE / 3600, 4),
    }


def _hours(config: Config, costs: Mapping[Job, Cost]) -> dict[str, Any]:
    """Of one GPU, and of all this machine's cores, for each stage that runs a network."""
    flops: dict[Stage, float] = defaultdict(float)
    for job, cost in costs.items():
        flops[job.stage] += cost.flops
    has_gpu = config.runtime.device != "cpu" and torch.cuda.is_available()
    hours = {
        stage.value: {
            "gpu": total / (timed_rate(config, stage, "cuda") if has_gpu else NOMINAL_GPU_RATE) / 3600,
            "cpu": total / timed_rate(config, stage, "cpu") / 3600,
        }
        for stage, total in flops.items()
        if total
    }
    return {"hours": hours, "gpu_timed": has_gpu, "gpu_hours": round(sum(own["gpu"] for own in hours.values()), 4)}


def plan_of(pipeline: Pipeline) -> dict[str, Any]:
    check_operability(pipeline, Reporter())
    states = {job: job.state() for stage in Stage if not pipeline.obstacle(stage) for job in pipeline.jobs(stage)}
    unfinished = [job for job, state in states.items() if state != "done"]
    costs = {job: job.cost() for job in states}
    reasons = {job: reason_for(job, pipeline.config, pipeline.uses) for job in unfinished}
    return {
        "tasks": [
            {
                "stage": job.stage.value,
                "name": job.name,
                "state": state,
                "reason": reasons.get(job) or other_code(job),
            }
            for job, state in states.items()
        ],
        "outputs": pipeline.outputs(),
        "downloads": downloads_of(pipeline),
        "estimates": estimates(costs, unfinished)
        | _hours(pipeline.config, {job: costs[job] for job in unfinished}),
    }


def preflight(pipeline: Pipeline, stages: list[Stage], reporter: Reporter) -> None:
    """Raise now for what would otherwise stop these stages later: data, credentials, devices, disk, memory."""
    if Stage.INGEST not in stages and (
        job := next((j for j in pipeline.jobs(Stage.INGEST) if j.state() != "done"), None)
    ):
        raise Unfinished(job.name)
    pipeline.check(stages[-1], reporter)
    check_machine(pipeline, stages, reporter)


def check_machine(pipeline: Pipeline, stages: list[Stage], reporter: Reporter) -> None:
    """Its disks, its memory and its GPU."""
    unfinished = [job for stage in stages for job in pipeline.jobs(stage) if job.state() == "pending"]
    needs, runtime = estimates({job: job.cost() for job in unfinished}, unfinished), pipeline.config.runtime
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
    if (needed := needs["replay_bytes_a_node"]) > (memory := _host_memory()):
        raise BaguanError(
            f"Rollout training keeps {decimal(needed)} of states in a node's memory, and this one has "
            f"{decimal(memory)}. Lower `forecaster.rollout.buffer`, or use more nodes."
        )
    if needs["gpu_memory_bytes"]:
        _check_device(choose_device(runtime), needs, reporter)


def _host_memory() -> int:
    """Slurm may grant less than the machine has."""
    return int(os.getenv("SLURM_MEM_PER_NODE") or 0) * 2**20 or psutil.virtual_memory().total


def _check_device(device: torch.device, needs: dict[str, Any], reporter: Reporter) -> None:
    if device.type == "cpu":
        if needs["gpu_hours"] > 1:
            reporter.warn(f"PyTorch sees no GPU, and this run needs about {needs['gpu_hours']:.0f} GPU-hours.")
    elif (memory := torch.cuda.get_device_properties(device).total_memory) < needs["gpu_memory_bytes"]:
        reporter.warn(
            f"The run needs about {decimal(needs['gpu_memory_bytes'])} of GPU memory, and the GPU has "
            f"{decimal(memory)}. Lower `runtime.micro_batch` or `micro_tiles`, or set `runtime.recompute`."
        )
