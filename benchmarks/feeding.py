"""What it takes to keep a GPU fed, counted at the presets' real field sizes. It needs no GPU, and up to 5 GB.

    python benchmarks/feeding.py FOLDER [scoring] [errors] [superres] [forecaster] [synthesis] [start]

The fields are simulated noise, and come from the page cache.
"""

import argparse
import contextlib
import os
import shutil
import sys
import time
import timeit
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import scores.continuous
import torch
import xarray as xr
from numcodecs import blosc

from baguan.storage.archive import Archive, Entry, Origin
from baguan.storage.grid import Grid
from baguan.storage.outputs import Output
from baguan.storage.zarr_layout import MAX_TIMES_PER_SHARD
from baguan.tasks.config.loading import load_config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.findings import adopt
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.graph.trial import fill_with_noise
from baguan.tasks.model.files import WEIGHTS
from baguan.tasks.statistics import climatology
from baguan.tasks.superres.coarse import paired_series
from baguan.tasks.superres.lanes import Lanes
from baguan.tasks.superres.objective import Tiles
from baguan.tasks.superres.stage import build_downscaler
from baguan.tasks.training.objective import Draw
from baguan.tasks.training.ranks import Ranks
from baguan.tasks.training.samples import Samples
from baguan.tasks.training.tiers import stage_on_ssd
from baguan.tasks.verify import errors as error_scores
from baguan.tasks.verify.cases import Case
from baguan.tasks.verify.records import RecordReader
from baguan.tasks.verify.regions import Regions

PAPER = load_config("paper")
SOURCES = [
    f"{role}={{source: simulated, like: ifs, resolution: {step}}}"
    for role, step in (("coarse", 0.25), ("fine", 0.1))
]
_calls: Counter[str] = Counter()
sys.addaudithook(lambda event, _: _calls.update([event]) if event in ("open", "os.scandir", "os.listdir") else None)


@contextlib.contextmanager
def counted() -> Iterator[Counter[str]]:
    """Opens, listings and stats, the bytes read and decoded, and the processor's seconds."""
    counts, calls, decompress, stat = Counter[str](), _calls.copy(), blosc.decompress, os.stat
    read, used = psutil.Process().io_counters().read_chars, time.process_time()
    with (
        mock.patch.object(
            blosc, "decompress", lambda data, out: counts.update(decoded=out.nbytes) or decompress(data, out)
        ),
        mock.patch.object(os, "stat", lambda *args, **kwargs: counts.update(stat=1) or stat(*args, **kwargs)),
    ):
        yield counts
    counts.update(_calls - calls)
    counts.update(read=psutil.Process().io_counters().read_chars - read, seconds=time.process_time() - used)


def opened(preset: str, root: Path, *changes: str) -> Pipeline:
    return Pipeline(load_config(preset, [f"root={root}", *SOURCES, "runtime.device=cpu", *changes]))


def brief(train: str, **others: str) -> str:
    periods = {"synthetic": [], "validation": [], "test": [], "train": train, "superres": train}
    return f"periods={periods | others}"


def scoring(root: Path) -> str:
    """One of the paper's 82 channels, with that share of the host's memory and of what an 80 GB card has to
    spare."""
    periods = brief("2020-01-01", validation="2020-02-01", test="2020-03-01/2020-03-16")
    changes = ["variables=[msl]", "statics=[]", "coarse=null", f"runtime.memory_gb={PAPER.runtime.memory_gb / 82}"]
    fill_with_noise((pipeline := opened("paper", root, periods, *changes)).ingests["fine"])
    with mock.patch.object(climatology, "_DAYS_FOR_A_CYCLE", 1):
        pipeline.jobs(Stage.STATISTICS)[0].run(Reporter())
    job = pipeline.scorecard["persistence"]
    job.predictor.states_kept = pipeline.recipe.forecaster.states_kept
    with counted() as counts, mock.patch("baguan.tasks.verify.stage.spare_bytes", lambda _: 38e9 / 82):
        job.run(Reporter())
    chunks = RecordReader(job.output).chunks(job.period)
    pairs = sum((one[..., 0, 0] > 0).sum() for chunk in chunks for s, one in chunk.items() if s.family == "errors")
    truth, state = job.experiment.fine.archive, job.experiment.state_bytes
    packed = sum(truth.data.sizes().values()) / len(job.experiment.fine.wanted[pipeline.channels[0]]) / state
    states = (counts["read"] + counts["decoded"] * (1 - packed)) / state
    return f"{states / pairs:.2f} states read for each of {pairs} starts and leads"


def errors(_: Path) -> str:
    """RMSE, bias and ACC of 16 global 0.25° fields, against the package `scores`."""
    grid, channels = Grid.whole_globe(0.25), PAPER.channels()[:16]
    fields = np.random.default_rng(0).standard_normal((3, 1, len(channels), *grid.shape), np.float32)
    fields[0] += fields[1] + 0.1
    forecast, truth, normal = map(torch.from_numpy, fields)
    times, valid = np.zeros(1, int), np.ones(fields.shape[2:], bool)
    case, regions = Case(times, 6, (6,), channels, forecast, valid, times, truth, normal), Regions(grid, {})

    def ours() -> np.ndarray:
        metrics = error_scores.metrics(np.stack([one[0, 0] for _, one in error_scores.errors(regions, case)]))
        return np.array([metrics[name][0] for name in ("rmse", "bias", "acc")])

    def theirs() -> np.ndarray:
        made, seen, usual = (xr.DataArray(one[0], dims=("channel", "latitude", "longitude")) for one in fields)
        how = {"preserve_dims": ["channel"], "weights": xr.DataArray(grid.latitude_weights(), dims="latitude")}
        # It has no uncentred ACC, which three mean squares give.
        square, one, other = (
            scores.continuous.mse(*pair, **how) for pair in ((made, seen), (made, usual), (seen, usual))
        )
        bias = scores.continuous.additive_bias(made, seen, **how)
        return np.array([square**0.5, bias, (one + other - square) / 2 / (one * other) ** 0.5])

    own, other = (min(timeit.repeat(one, number=1, repeat=3)) for one in (ours, theirs))
    apart = abs(ours() / theirs() - 1).max()
    return f"{own:.3f} s against {other:.3f} s, {other / own:.1f} times as fast; they differ by {apart:.0e} at most"


def superres(root: Path) -> str:
    pipeline, steps = opened("paper", root, brief("2020-01-01T00/2020-01-01T06")), 64
    experiment, settings = pipeline.recipe.experiment, pipeline.config.superres
    one = opened("paper", root, brief("2020-01-01T00/2020-01-01T06"), "variables=[z_50]", "statics=[]")
    for ingest in (pipeline.ingests["coarse"], one.ingests["fine"]):
        fill_with_noise(ingest)
    pair = paired_series(experiment, pipeline.periods.train, 0)
    model = build_downscaler(settings, pair[0].archive.grid, experiment.grid, len(experiment.channels), 0, 0)
    tiles = Tiles(model, pair, pair, np.ones((1, *experiment.grid.shape), bool), 1)
    tiles.lanes, slots = Lanes(pair[0], settings.tiles_per_state, settings.batch, 0), range(settings.batch)
    loads = tiles.loads(
        Draw(slots, [np.random.default_rng([step, s]) for s in slots], step) for step in range(steps + 1)
    )
    batch = next(loads)()
    with counted() as counts:
        for load in loads:
            load()
    used = batch.windows.nbytes + batch.targets.nbytes
    return (
        f"{counts['open'] / steps:.0f} opens and {counts['seconds'] / steps:.2f} s of processor time a step; "
        f"{counts['decoded'] / steps / 1e9:.2f} GB decoded for {used / 1e9:.2f} GB used"
    )


def forecaster(root: Path) -> str:
    """The `gpu` preset on 200×300 points, with data that does not fit in memory."""
    data = [
        f"variables={PAPER.variables}",
        "coarse=null",
        "fine.area=59.9/0/40/29.9",
        brief("2020-01-01/2020-01-16"),
    ]
    fill_with_noise((pipeline := opened("gpu", root, *data)).ingests["fine"])
    config, series, steps = pipeline.config, pipeline.recipe.experiment.real(pipeline.periods.train), 10
    # A GPU's pinned memory is used again and again, as this is.
    batch = np.ones((config.forecaster.finetune.batch * 3, len(series.channels), *series.archive.grid.shape), "f4")
    assert config.runtime.ssd is not None
    series.ssd = stage_on_ssd([series], config.runtime.ssd, pipeline.root, Ranks(), Reporter())
    with counted() as counts:
        for starts in np.random.default_rng(0).choice(series.times[1:-1], (steps, len(batch) // 3)):
            series.read((starts[:, None] + [-6, 0, 6]).ravel(), out=batch)
    return f"{counts['seconds'] / steps:.2f} s of processor time and {counts['open'] / steps:.0f} opens a step"


def synthesis(root: Path) -> str:
    """Two channels of four 0.1° times, and then again with another model for one. The network takes 1 s a field."""
    changes = [
        brief("2020-01-01T00", validation="2020-01-02T00", synthetic="2019-01-01"),
        "variables=[t2m, msl]",
        "statics=[]",
    ]
    changes += [
        "superres={steps: 1, batch: 1, validations: 1, validation_samples: 1, network: {width: 12, depths: [1]}}"
    ]
    lines = []
    for more in ([], ["superres.overrides.msl.steps=2"]):
        pipeline = opened("open", root, *changes, "superres.trunk_steps=0", *more)
        for ingest in () if more else pipeline.ingests.values():
            fill_with_noise(ingest)
        for job in (*pipeline.jobs(Stage.STATISTICS), *pipeline.jobs(Stage.SUPERRES)):
            job.run(Reporter())
        field, calls = (
            pipeline.recipe.experiment.real(pipeline.periods.train).read(pipeline.periods.train.times(6))[:, 0],
            [],
        )

        def network(*_: object, calls: list[float] = calls, field: np.ndarray = field) -> np.ndarray:
            calls.append(time.monotonic())
            time.sleep(1)
            return field

        with mock.patch("baguan.tasks.superres.synthesis.super_resolve", network):
            (job := pipeline.jobs(Stage.SYNTHESIS)[0]).run(Reporter())
        shards = [path.stat().st_nlink for path in Path(job.archive.data.url).glob("t2m/c/*/0/0")]
        shared = f"{sum(links > 1 for links in shards)} of the other's {len(shards)} shards share their bytes"
        lines.append(
            shared if more else f"the network idles {1e3 * (np.median(np.diff(calls)) - 1):.0f} ms between fields"
        )
    return "; ".join(lines)


def _write_ledger(archive: Archive, pipeline: Pipeline, times: np.ndarray) -> None:
    for channel in pipeline.channels:
        for number in np.unique(numbers := archive.layout.index(times) // MAX_TIMES_PER_SHARD).tolist():
            page = {t: Entry(f"{t:016}", Origin("0" * 16, "simulated")) for t in times[numbers == number].tolist()}
            archive._save_page(channel, number, page)


def start(root: Path) -> str:
    """A rank of `paper` finds its data and its node's staged states. The archives have whole ledgers, but no
    fields."""

    def rank() -> Pipeline:
        pipeline = opened("paper", root)
        periods = (pipeline.periods.train, pipeline.periods.validation, pipeline.periods.synthetic)
        gaps = {f"{channel.name} {period}": [] for channel in pipeline.channels for period in periods}
        outputs = {job.name: [f"superres/{job.subject}", {}] for job in pipeline.recipe.superres}
        adopt(
            {"outputs": outputs, "unusable": dict.fromkeys(pipeline.ingests, gaps), "synthesis": True},
            pipeline.recipe,
        )
        return pipeline

    for job in (pipeline := rank()).recipe.superres:
        (output := Output(job.output.folder, job.name)).write(WEIGHTS, b"")
        output.commit({})
    for series in pipeline.recipe.trainings[1].training_series():
        _write_ledger(series.archive, pipeline, series.times)
    ranks = Ranks(0, 32, 8)
    with counted() as counts, mock.patch.object(Ranks, "sum", lambda _, *values: list(values)):
        job = (pipeline := rank()).recipe.trainings[1]
        samples, _ = Samples(job.training_series(), 4), job.validation_series()
        samples.keep_to(ranks.slots(samples.slot_order(32), whole_node=True), [6])
        ssd = pipeline.config.runtime.ssd.model_copy(update={"gb": 7000})
        with mock.patch("baguan.storage.ssd.SsdTier.has", lambda tier, _: tier.path.exists()):
            stage_on_ssd(list(samples.readers.values()), ssd, pipeline.root, ranks, Reporter())
    calls = sum(counts[kind] for kind in ("open", "stat", "os.scandir", "os.listdir"))
    seconds = counts["seconds"]
    return f"{calls} calls and {seconds:.0f} s of processor time: {seconds + calls / 1e3:.0f} s at 1 ms a call"


def main() -> None:
    rows = {row.__name__: row for row in (scoring, errors, superres, forecaster, synthesis, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=list(rows))
    options = parser.parse_args()
    for name in options.rows:
        (root := options.folder.resolve() / f"feeding-{name}").mkdir(parents=True)
        try:
            print(f"{name}: {rows[name](root)}", flush=True)
        finally:
            shutil.rmtree(root)


if __name__ == "__main__":
    main()
