"""One rank of a forecaster's training, as torchrun starts it. It needs no Prefect."""

import datetime as dt
import faulthandler
import json
import os
import re
import signal
import threading
import time
import traceback
from pathlib import Path

from baguan.tasks.core.failures import message_for
from baguan.tasks.core.reporter import Reporter

# Of exchanges within a step. The long waits, as for staging, are in `Ranks`.
_STEP_TIMEOUT = dt.timedelta(minutes=30)
# What a rank raises because another one has gone.
_CONSEQUENCE = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe")


class _Relay(Reporter):
    """To the process that started the ranks."""

    def send(self, *report: object) -> None:
        from baguan.flows.launch.torchrun import REPORT_MARK

        os.write(1, f"{REPORT_MARK}{json.dumps(report)}\n".encode())

    def progress(self, done: int, total: int, note: str = "") -> None:
        self.send("progress", done, total, note)

    def curve(self, rows: list[list[float]]) -> None:
        self.send("curve", rows)

    def info(self, message: str) -> None:
        self.send("info", message)

    def warn(self, message: str) -> None:
        self.send("warn", message)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _train() -> None:
    import torch
    import torch.distributed as dist

    from baguan.storage.errors import BaguanError
    from baguan.tasks.config.schema import Config
    from baguan.tasks.core.devices import choose_device
    from baguan.tasks.graph.findings import FINDINGS, adopt
    from baguan.tasks.graph.pipeline import Pipeline
    from baguan.tasks.training.ranks import current_ranks

    config, place = Config.deserialised(os.environ["BAGUAN_RANK_CONFIG"]), os.environ["BAGUAN_RANK_PLACE"]
    if gpu := choose_device(config.runtime).type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if gpu else "gloo", timeout=_STEP_TIMEOUT)
    pipeline, ranks = Pipeline(config, read_only=True), current_ranks()
    if (findings := (pipeline.root / place).read_json(FINDINGS)) is None:
        raise BaguanError(f"The node of rank {ranks.rank} does not see {config.root}. All nodes must share it.")
    adopt(findings, pipeline.recipe)
    job = next(job for job in pipeline.recipe.trainings if job.name == os.environ["BAGUAN_RANK_JOB"])
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: setattr(ranks, "stopping", True))
    job.build(_Relay() if ranks.is_leader else Reporter())
    if ranks.is_leader:
        _Relay().send("written", job.output.written)
    ranks.sum(0)


def main() -> None:
    from baguan.tasks.core.interruption import Stopped

    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    (logs := Path(os.environ["BAGUAN_RANK_LOGS"])).mkdir(parents=True, exist_ok=True)
    with (logs / f"rank-{os.environ['RANK']}.log").open("ab") as log:
        os.dup2(log.fileno(), 2)  # So that it also gets what CUDA and NCCL print.
    faulthandler.enable()
    try:
        _train()
    except Stopped:
        _Relay().send("error", "The ranks were told to stop, and have checkpointed. The same command continues.")
    except Exception as error:
        traceback.print_exc()
        if message := message_for(error):
            _Relay().send("error", message)
        elif not _CONSEQUENCE.search(str(error)):
            _Relay().send("crash", int(os.environ["RANK"]), traceback.format_exc(limit=-3)[-2000:].rstrip())
        os._exit(1)
    os._exit(0)  # Prefetching threads and the process group need not be waited for.


if __name__ == "__main__":
    main()
