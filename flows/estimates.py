"""What a configuration will cost, from its grids, periods and network sizes alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from baguan.flows.pipeline import Pipeline
from baguan.tasks.forecast.ensemble import routes_to
from baguan.tasks.forecast.model_files import build_forecaster
from baguan.tasks.jobs import Job
from baguan.tasks.stages import Stage
from baguan.tasks.superres.coarse import aligned_axes
from baguan.tasks.superres.stage import SuperresJob
from baguan.tasks.training.baguan_stages import IteratedJob
from baguan.tasks.training.stage import ForecasterJob, ReplayJob
from baguan.tasks.verify.predictors import Trained

# The share of their size that fields keep in an archive: ERA5's 0.4 to 0.65, rounded ones less, exact ones more.
_COMPRESSION = {"real": 0.55, "grib": 0.45, "exact": 0.65}
_LEDGER_BYTES = 65
_TENSORBOARD_BYTES_A_STEP = 100
_CLIMATOLOGY_FIELDS = 28
# What BaguanHR's authors sustained on an A800: 364.7 TFLOPs in 4.8 s.
_FLOPS_A_SECOND = 76e12
# For each token, channel and block, what autograd keeps of a Swin block in float32.
_ACTIVATION_BYTES = 88
# Of one start, lead, channel and region, with a share for extremes and spectra.
_RECORD_BYTES = 48
_PROCESS_BYTES = 1e9


@dataclass
class Cost:
    """Of one job, or of several. `checkpoints` exist only while it runs."""

    transfer: float = 0
    kept: float = 0
    checkpoints: float = 0
    host_memory: float = 0
    gpu_memory: float = 0
    flops: float = 0


@dataclass(frozen=True)
class _Network:
    parameters: float
    # Of one sample.
    flops: float
    activation_bytes: float

    def training(self, steps: int, batch: int, at_once: int | None, constants: float, data: float) -> Cost:
        """Weights, gradients and two moments take 16 bytes a parameter; a backward pass, twice a forward one."""
        return Cost(
            kept=4 * self.parameters + constants + _TENSORBOARD_BYTES_A_STEP * steps,
            checkpoints=3 * (16 * self.parameters + constants),
            host_memory=data + 2 * 16 * self.parameters,
            gpu_memory=16 * self.parameters + min(at_once or batch, batch) * self.activation_bytes,
            flops=3 * self.flops * steps * batch,
        )


class Estimates:
    def __init__(self, pipeline: Pipeline, trains: bool = True) -> None:
        self.pipeline, self.config, self.runtime = pipeline, pipeline.config, pipeline.config.runtime
        self.costs: dict[Job, Cost] = {}
        self.scratch = self.ssd = 0.0
        self._ingests()
        if trains and not pipeline.obstacle(Stage.ROLLOUT):
            self.points = math.prod(pipeline.experiment.grid.shape)
            self.state_bytes = 4 * self.points * len(pipeline.channels)
            self._superres()
            self._forecasters()

    def _times(self, *periods: str) -> int:
        return sum(len(getattr(self.pipeline.periods, name).times(self.config.step_hours)) for name in periods)

    def _held(self, *periods: str) -> float:
        return min(self.runtime.memory_gb * 1e9, self._times(*periods) * self.state_bytes)

    @staticmethod
    def _archived(fields: int, points: int, kind: str) -> float:
        return fields * (4 * points * _COMPRESSION[kind] + _LEDGER_BYTES)

    def _activations(self, tokens: int, width: int, blocks: int, recompute: bool = False) -> float:
        a_block = tokens * width * _ACTIVATION_BYTES / (1 if self.runtime.bfloat16 is False else 1.6)
        return a_block + 4 * tokens * width * blocks if recompute else a_block * blocks

    def _ingests(self) -> None:
        for ingest in self.pipeline.ingests.values():
            source, points = ingest.source, math.prod(ingest.archive.grid.shape)
            for job in ingest.jobs:
                transfer = source.transfer_bytes(job.lacking) if job.lacking else 0
                self.costs[job] = Cost(transfer, self._archived(sum(map(len, job.wanted.values())), points, "real"))
            largest = max(ingest.jobs, key=lambda job: self.costs[job].transfer)
            at_once = source.scratch_bytes(largest.lacking) if largest.lacking else 0
            if at_once and source.settings.keep_raw:
                self.scratch += sum(self.costs[job].transfer for job in ingest.jobs)
            self.scratch = max(self.scratch, at_once)

    def _swin2sr(self, job: SuperresJob) -> tuple[_Network, int]:
        """The network on one tile, and how many tiles cover the grid."""
        experiment, settings, network = job.experiment, job.settings, job.settings.network
        assert experiment.coarse is not None
        rows, cols = aligned_axes(experiment.coarse.archive.grid, experiment.grid, settings.tile)
        width, blocks, tokens = network.width, sum(network.depths), rows.tile * cols.tile
        stems = 2 * len(experiment.channels) * (rows.coarse_stride + 4) ** 2
        stems += (
            len(experiment.statics) + network.learned_channels + network.detail_channels
        ) * rows.fine_stride**2
        weights = width * (stems + width * (8 * blocks + 9 * len(network.depths)))
        flops = tokens * (2 * weights + 4 * blocks * network.window**2 * width)
        parameters = weights + network.learned_channels * self.points
        tiles = math.prod(len(axis.covering_starts(settings.overlap)) for axis in (rows, cols))
        return _Network(parameters, flops, self._activations(tokens, width, blocks)), tiles

    def _superres(self) -> None:
        pipeline, constants = self.pipeline, self.points
        for statistics in pipeline.statistics.jobs:
            size = 4 * self.points * _CLIMATOLOGY_FIELDS
            self.costs[statistics] = Cost(kept=size, host_memory=8 * size)
        flops_a_state = models = 0.0
        for job in pipeline.superres:
            (network, tiles), settings = self._swin2sr(job), job.settings
            data = self._held("superres", "validation")
            self.costs[job] = network.training(
                settings.steps, settings.batch, self.runtime.micro_tiles, constants, data
            )
            flops_a_state += network.flops * tiles
            models += 4 * network.parameters + constants
            if job.trunk:
                sizes = (job.trunk.settings.steps, settings.batch, self.runtime.micro_tiles)
                self.costs[job.trunk] = network.training(*sizes, constants, data)
        for part in pipeline.synthesis.jobs if pipeline.synthesis else ():
            times = len(part.times)
            kept = self._archived(times * len(pipeline.channels), self.points, self.config.synthesis.precision)
            self.costs[part] = Cost(kept=kept, gpu_memory=models, flops=flops_a_state * times)
        for scored in self._scored("superres"):
            self.costs[scored] = Cost(gpu_memory=models, flops=flops_a_state * self._starts())

    def _starts(self) -> int:
        return self._times(self.config.evaluate.period) * self.config.step_hours // 12

    def _scored(self, *names: str) -> list[Job]:
        reachable = not self.pipeline.obstacle(Stage.EVALUATE)
        return [job for job in self.pipeline.scorecard.scored if job.subject in names] if reachable else []

    def _network(self, job: ForecasterJob) -> _Network:
        experiment, sizes, decoder = job.experiment, job.architecture.network, job.architecture.decoder
        with torch.device("meta"):
            model = build_forecaster(
                job.architecture, experiment.channels, len(experiment.statics), experiment.grid
            ).network
        tokens, parameters = math.prod(model.shape.tokens), sum(p.numel() for p in model.parameters())
        window = tokens if decoder else min(tokens, math.prod(sizes.window))
        attended = sizes.depth * sizes.width + (2 * decoder.depth * decoder.width if decoder else 0)
        return _Network(
            parameters,
            tokens * (2 * (parameters - model.positions.numel()) + 4 * window * attended),
            self._activations(tokens, sizes.width, round(attended / sizes.width), self.runtime.recompute)
            + 6 * self.state_bytes,
        )

    def _forecasters(self) -> None:
        pipeline, runtime = self.pipeline, self.runtime
        constants = self.points * (len(pipeline.channels) + 4 * len(pipeline.experiment.statics))
        ranks = runtime.nodes * (max(1, torch.cuda.device_count()) if runtime.ranks == "auto" else runtime.ranks)
        networks = {(job.architecture, job.experiment.grid): job for job in pipeline.recipe.jobs}
        sized = {key: self._network(job) for key, job in networks.items()}
        for job in pipeline.recipe.jobs:
            batch, at_once, steps = job.optimisation.batch, runtime.micro_batch, job.optimisation.steps
            data = self._held("train", "validation", *(["synthetic"] if job.synthesis else []))
            data += 2 * min(at_once or batch, batch) * self.state_bytes
            if isinstance(job, ReplayJob):
                data += max(1, batch // ranks) * job.settings.rollout.buffer * self.state_bytes
            network = sized[job.architecture, job.experiment.grid]
            self.costs[job] = network.training(steps, batch, at_once, constants, data)
            self.costs[job].flops *= (2 + job.iterations) / 2 if isinstance(job, IteratedJob) else 1
        if runtime.ssd:
            own_share = self._times("train", "synthetic") * self.state_bytes / runtime.nodes
            self.ssd = min(runtime.ssd.gb * 1e9, own_share)
        host, final = self._held(self.config.evaluate.period) + 6 * self.state_bytes, pipeline.recipe.final
        for scored in [] if pipeline.obstacle(Stage.EVALUATE) else pipeline.scorecard.scored:
            records = self._starts() * len(scored.recorded) * len(pipeline.channels) * _RECORD_BYTES
            self.costs.setdefault(scored, Cost(host_memory=host)).kept = records * len(
                scored.verification.regions.names
            )
            if isinstance(model := scored.predictor, Trained):
                routes = routes_to(scored.leads[-1], list(model.jobs), model.pruning)
                steps = sum(map(len, routes.values())) - 1
                self.costs[scored].flops = (
                    sized[final.architecture, final.experiment.grid].flops * steps * self._starts()
                )

    def summary(self, unfinished: list[Job]) -> dict[str, Any]:
        """What is kept counts every job; the rest, only these."""
        todo = [self.costs[job] for job in unfinished if job in self.costs]
        checkpoints = max((cost.checkpoints for cost in todo), default=0)
        return {
            "transfer_bytes": round(sum(cost.transfer for cost in todo)),
            "disk_bytes": {
                "root": round(sum(c.kept for c in self.costs.values())),
                "scratch": round(self.scratch),
                "ssd": round(self.ssd),
            },
            "root_bytes_to_write": round(sum(cost.kept for cost in todo) + checkpoints),
            "host_memory_bytes": round(_PROCESS_BYTES + max((cost.host_memory for cost in todo), default=0)),
            "gpu_memory_bytes": round(max((cost.gpu_memory for cost in todo), default=0)),
            "gpu_hours": round(sum(cost.flops for cost in todo) / _FLOPS_A_SECOND / 3600, 4),
        }
