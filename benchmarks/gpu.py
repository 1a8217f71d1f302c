"""Seconds, waiting and memory of a preset's steps at full size, by the real trainer on made-up fields.

python benchmarks/gpu.py paper finetune --batch 1          # one rank's share of a step
python benchmarks/gpu.py gpu finetune rollout superres synthesis forecast --set runtime.memory_gb=0

The fields are simulated, and written to a temporary archive. `gpu` gets the paper's channels on 200×300 points.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from baguan.models.downscaler import Downscaler
from baguan.models.forecaster import Forecaster
from baguan.storage.archive import Archive, Origin
from baguan.storage.checkpoints import Checkpoints
from baguan.storage.folder import Folder
from baguan.storage.grid import Grid
from baguan.storage.periods import parse_time
from baguan.storage.series import Series, hold_within
from baguan.storage.threads import in_parallel
from baguan.storage.variables import Channel
from baguan.tasks.config.loading import load_config
from baguan.tasks.config.schema import Config
from baguan.tasks.core.devices import choose_device, on_device
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.model.files import build_forecaster
from baguan.tasks.model.rollout import read_history, rollout
from baguan.tasks.model.settings import Architecture
from baguan.tasks.superres.objective import Tiles
from baguan.tasks.superres.stage import build_downscaler
from baguan.tasks.superres.synthesis import rounded_like_grib
from baguan.tasks.training.objective import Objective
from baguan.tasks.training.objectives import Replay, SingleStep
from baguan.tasks.training.ranks import Ranks
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.settings import Optimisation
from baguan.tasks.training.tensorboard_log import TensorBoardLog
from baguan.tasks.training.trainer import Trainer

WORK = ("finetune", "rollout", "superres", "synthesis", "forecast")
_WARM_UP = 4
_REGION = Grid(60, 0, 0.25, 0.25, 81, 121), Grid(60, 0, 0.1, 0.1, 200, 300)
_GLOBE = Grid.whole_globe(0.25), Grid.whole_globe(0.1)


class _Enough(Exception):
    pass


class _Stopwatch(Reporter):
    """Told of each finished step; it ends the work after so many that count."""

    def __init__(self, steps: int) -> None:
        self.steps, self.moments, self.waits = steps, [time.perf_counter()], list[float]()

    def progress(self, done: int = 0, total: int = 0, note: str = "") -> None:
        self.moments.append(time.perf_counter())
        if len(self.moments) > _WARM_UP + self.steps:
            raise _Enough

    def __str__(self) -> str:
        seconds = np.diff(self.moments)
        waiting = (
            f", of which {statistics.mean(self.waits[_WARM_UP:]):.3f} s waiting for data" if self.waits else ""
        )
        return f"{seconds[_WARM_UP:].mean():.3f} s a step{waiting}; the first took {seconds[0]:.0f} s"


class _WaitLog(TensorBoardLog):
    def __init__(self, waits: list[float]) -> None:
        self.waits = waits

    def add(self, step: int, values: dict[str, float]) -> None:
        self.waits.append(values["seconds/waiting for data"])


@dataclass
class Trial:
    config: Config
    grids: tuple[Grid, Grid]
    folder: Folder
    batch: int | None

    def _series(self, name: str, grid: Grid, channels: Sequence[Channel], count: int) -> Series:
        """Smooth fields with some noise, at GRIB's precision, so that they compress about as analyses do."""
        archive, times = Archive(self.folder / name, grid, 6, {}), parse_time("2024") + 6 * np.arange(count)
        waves = np.outer(np.cos(grid.latitudes / 7), np.sin(grid.longitudes / 9))
        field = rounded_like_grib(np.float32(waves + 0.01 * np.random.default_rng(0).normal(size=grid.shape)))

        def write(index: int) -> None:
            fields = (np.roll(field, index + step, axis=1) for step in range(count))
            archive.write(channels[index], times, fields, [Origin("", "simulated")] * count)

        archive.declare(channels, int(times[-1]))
        list(in_parallel(write, range(len(channels))))
        hold_within([series := Series(archive, channels, times)], self.config.runtime.memory_gb * 1e9)
        return series

    @cached_property
    def coarse(self) -> Series:
        return self._series("coarse", self.grids[0], self.config.channels(), 2)

    @cached_property
    def fine(self) -> Series:
        return self._series(
            "fine",
            self.grids[1],
            self.config.channels(),
            2 + self.config.forecaster.history if self.grids[1].periodic else 32,
        )

    def _samples(self) -> Samples:
        return Samples([self.fine], 1, range(6 - 6 * self.config.forecaster.history, 7, 6))

    def _forecaster(self) -> Forecaster:
        config = self.config
        sizes: Any = (config.channels(), len(config.statics), self.grids[1])
        with choose_device(config.runtime):
            model = build_forecaster(
                Architecture(network=config.forecaster.network, history=config.forecaster.history), *sizes
            )
        return on_device(model, config.runtime)

    def _downscaler(self) -> Downscaler:
        config = self.config
        sizes: Any = (*self.grids, len(config.channels()), 0, len(config.statics))
        model = build_downscaler(config.superres.of(config.channels()[0]), *sizes)
        model.statics = torch.randn(len(config.statics), *self.grids[1].shape)
        return on_device(model, config.runtime.model_copy(update={"recompute": False}))

    def _train(self, objective: Objective, settings: Optimisation, watch: _Stopwatch) -> None:
        runtime = self.config.runtime.model_copy(update={"checkpoint_seconds": 1e9})
        checkpoints, log = Checkpoints(self.folder / "checkpoints"), _WaitLog(watch.waits)
        watch.moments[:] = [time.perf_counter()]
        Trainer(objective, settings, [0], runtime, checkpoints, log, watch, Ranks()).train()

    def _stage(self, name: str) -> Any:
        settings = getattr(self.config.forecaster, name)
        return settings.model_copy(update={"batch": self.batch or settings.batch, "validations": 1})

    def finetune(self, watch: _Stopwatch) -> None:
        self._train(SingleStep(self._forecaster(), self._samples(), self.fine, 1), self._stage("finetune"), watch)

    def rollout(self, watch: _Stopwatch) -> None:
        settings = self._stage("rollout")
        self._train(Replay(self._forecaster(), self._samples(), self.fine, settings, False), settings, watch)

    def superres(self, watch: _Stopwatch) -> None:
        channel, grid = self.config.channels()[0], self.grids[1]
        pair = self.coarse, self._series("target", grid, [channel], 2)
        objective = Tiles(self._downscaler(), pair, pair, np.ones((1, *grid.shape), bool), 1)
        self._train(objective, self.config.superres.of(channel).model_copy(update={"validations": 1}), watch)

    def synthesis(self, watch: _Stopwatch) -> None:
        """A step makes one field of one channel."""
        model = self._downscaler().eval()
        state = torch.from_numpy(self.coarse.read(self.coarse.times[:1])).to(model.mean.device)
        while True:
            model.downscale(state, torch.zeros(1, device=state.device), self.config.superres.overlap).cpu()
            watch.progress()

    def forecast(self, watch: _Stopwatch) -> None:
        times, model = self.fine.times[-1:], self._forecaster().eval()
        for state in rollout(model, read_history(self.fine.read, times, model), times, _WARM_UP + watch.steps):
            state[0, 0, 0, 0].item()
            watch.progress()


@contextlib.contextmanager
def _peak_memory(device: torch.device) -> Iterator[Callable[[], str]]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    yield lambda: f"; {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU" if device.type == "cuda" else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset", choices=["gpu", "paper", "open"])
    parser.add_argument("work", nargs="+", choices=WORK)
    parser.add_argument("--batch", type=int, help="The forecaster's samples in a step; by default the preset's.")
    parser.add_argument("--steps", type=int, default=10, help=f"That are timed, after {_WARM_UP} that are not.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    paper = load_config("paper")
    data = [f"{key}={getattr(paper, key)}" for key in ("variables", "statics")]
    data += ["root=.", "fine={source: mars}", "periods.train=2020"]
    config = load_config(options.preset, [*(data if options.preset == "gpu" else ()), *options.set])
    device = choose_device(config.runtime)
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", "with PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(config, _REGION if options.preset == "gpu" else _GLOBE, Folder(folder), options.batch)
        for name in options.work:
            watch = _Stopwatch(options.steps)
            with _peak_memory(device) as peak, contextlib.suppress(_Enough):
                getattr(trial, name)(watch)
            print(f"{options.preset} {name}: {watch}{peak()}", flush=True)


if __name__ == "__main__":
    main()
