"""Time and memory of the paper's forecaster at full size. It needs torch, einops and the `models` folder only.

python benchmarks/gpu.py                                # a training step and a forecast step on a GPU
python benchmarks/gpu.py --device cpu --forecast-only --repeats 0
"""

import argparse
import resource
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch

sys.modules["baguan"] = checkout = types.ModuleType("baguan")
checkout.__path__ = [str(Path(__file__).resolve().parents[1])]

from baguan.models.baguan_hr import BaguanHR, BaguanHRShape  # noqa: E402
from baguan.models.forecaster import Forecaster  # noqa: E402
from baguan.models.losses import state_mae  # noqa: E402
from baguan.models.speed import accelerate  # noqa: E402


def paper_forecaster(rows: int, cols: int, depth: int) -> Forecaster:
    levels = [range(first + start, first + stop) for first in range(0, 65, 13) for start, stop in ((0, 9), (6, 13))]
    shape = BaguanHRShape(
        grid=(rows, cols),
        periodic=True,
        groups=[*levels, range(65, 80), range(80, 86)],
        outputs=82,
        patch=9,
        width=1536,
        depth=depth,
        heads=16,
        window=(20, 40),
        token_width=128,
        group_queries=1,
        ensemble_queries=12,
        drop_path=0.2,
        calendar="tables",
        last_row="copy",
        overlap=0,
    )
    return Forecaster(BaguanHR(shape), 80, 6)


def report(name: str, step: Callable[[], object], repeats: int, device: torch.device) -> None:
    """The first call warms up and compiles, and counts only if it is the only one."""
    gpu, seconds = device.type == "cuda", []
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + repeats):
        started = time.perf_counter()
        step()
        if gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() if gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{name}: {min(seconds):.2f} s, {peak / 1e9:.1f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--forecast-only", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=3, default=[1801, 3600, 24], metavar=("ROWS", "COLS", "DEPTH"))
    for switch in ("--bfloat16", "--compile", "--recompute"):
        parser.add_argument(switch, action=argparse.BooleanOptionalAction, help="By default on for a GPU.")
    options = parser.parse_args()
    device = options.device
    bfloat16, compiled, recompute = (
        device.type == "cuda" if chosen is None else chosen
        for chosen in (options.bfloat16, options.compile, options.recompute)
    )
    with device:
        model = paper_forecaster(*options.size)
        state, noon = torch.randn(1, 82, *options.size[:2]), (torch.tensor([10]), torch.tensor([12]))
        rows, chance = torch.ones(options.size[0]), torch.rand(1, options.size[2], 2)
    accelerate(model, bfloat16=bfloat16, recompute=recompute, compiled=compiled)
    print(
        f"{sum(p.numel() for p in model.parameters()):,} parameters, {torch.get_num_threads()} threads", flush=True
    )
    with torch.no_grad():
        report("Forecast step", lambda: model.constrain(model(state, *noon)), options.repeats, device)
    if options.forecast_only:
        return
    optimiser, target = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), state.flip(3)

    def train() -> None:
        optimiser.zero_grad()
        state_mae(model(state, *noon, chance), target, rows, model.valid, model.scale).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()

    report("Training step", train, options.repeats, device)


if __name__ == "__main__":
    main()
