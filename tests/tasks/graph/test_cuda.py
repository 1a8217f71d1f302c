"""Every stage on a real GPU. Without one, these are skipped."""

import numpy as np
import pytest
import tiny
import torch
import xarray as xr

from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.stages import Stage
from baguan.tasks.graph.forecast import make_forecast

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STREAMING = "runtime={micro_batch: 2, micro_tiles: 2, memory_gb: 0, checkpoint_seconds: 0, compile: false}"
BRIEF = "{steps: 4, batch: 4, validations: 1, validation_samples: 4}"
VARIANTS = {
    "defaults": [
        "forecaster.network.drop_path=0.1",
        "forecaster.history=2",
        f"ensemble={BRIEF}",
        "ensemble={members: 3, unroll: 2, horizon: 2}",
        "runtime.checkpoint_seconds=0",
    ],
    "trunk": [STREAMING, "superres.trunk_steps=4", "runtime.recompute=true"],
    "boundary": [
        STREAMING,
        "boundary.width=1",
        "forecaster={insolation: true, network: {calendar: tables, overlap: 0}, pretrain: {optimiser: adamw}}",
        "runtime.replay_checkpoint_gb=1.0e-9",
    ],
    "baguan": [
        STREAMING,
        "recipe=baguan",
        "statics=[]",
        "forecaster.network.patch=2",
        f"baguan={{downstream: [regional, interleaved], regional: {BRIEF}, interleaved: {BRIEF}}}",
    ],
}


class StopsEachTrainingOnce(Reporter):
    def __init__(self):
        self.stopped = False

    def info(self, message):
        self.stopped = message.startswith("Resumed at step") or self.stopped

    def curve(self, rows):
        if rows[-1][0] >= 4 and not self.stopped:
            raise tiny.Stop


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_stages_resume_and_the_model_forecasts_as_on_a_cpu(tmp_path, variant):
    project, changes = tiny.Project.create(tmp_path), VARIANTS[variant]
    pipeline, resumed = project.pipeline(*changes, "runtime.device=cuda"), 0
    for job in (job for stage in Stage for job in pipeline.jobs(stage)):
        reporter = StopsEachTrainingOnce()
        try:
            pipeline.run_job(job, reporter)
        except tiny.Stop:
            pipeline.run_job(job, reporter)
        resumed += reporter.stopped
    assert resumed >= 3
    forecasts = []
    for runtime in ("{device: cpu}", "{device: cuda, bfloat16: false}", "{device: cuda}"):
        out = tmp_path / f"{len(forecasts)}.nc"
        make_forecast(project.pipeline(*changes, f"runtime={runtime}"), "2024-01-16T00", "24h", out, Reporter())
        forecasts.append(xr.load_dataset(out).t2m)
    np.testing.assert_allclose(forecasts[1], forecasts[0], atol=1e-3, rtol=0)
    np.testing.assert_allclose(forecasts[2], forecasts[0], atol=0.05, rtol=0)


def test_a_gpu_learns_what_a_cpu_does(tmp_path):
    """The copies run ahead on another stream, so a batch that came wrong or late would show in the losses."""
    curves = []
    for device in ("cpu", "cuda"):
        project, reporter = tiny.Project.create(tmp_path / device), tiny.Recorder()
        reporter.curve = lambda rows, device=device: curves.append((device, rows[-1]))
        project.run(
            STREAMING, f"runtime={{device: {device}, bfloat16: false}}", until=Stage.ROLLOUT, reporter=reporter
        )
    cpu, gpu = ([row for where, row in curves if where == device] for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu, cpu, rtol=5e-3)
