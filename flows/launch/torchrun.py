"""Training the forecaster on several ranks: starting torchrun on each node, and relaying what the ranks say."""

import contextlib
import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

from baguan.storage.errors import BaguanError
from baguan.storage.threads import usable_cores
from baguan.tasks.config.schema import Config
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.training.stage import ForecasterJob

# A line of a rank's output that starts with this holds a report in JSON.
REPORT_MARK = "\x1ebaguan "
_ATTEMPTS = 3
_SECONDS_TO_CHECKPOINT = 110


def train_on_ranks(config: Config, job: ForecasterJob, logs: Path, reporter: Reporter) -> None:
    """In place of `job.build`. When a rank dies, all start again from the last checkpoint. Each adds to a file of
    its own in `logs`."""
    for attempt in range(1, _ATTEMPTS + 1):
        before = job.checkpoints.step()
        with _Launch(config, job, logs) as launch:
            written = launch.relay(reporter)
        if written is not None:
            job.output.written = written
            return
        if attempt == _ATTEMPTS or (attempt > 1 and job.checkpoints.step() == before):
            raise BaguanError(f"A rank died. {launch.cause()}\nEach rank's log is in {logs}.")
        reporter.warn(f"A rank died, and all start again from the last checkpoint. {launch.cause()}")


def report_in(line: str) -> Any:
    """None for any other line, and for one into which another process has written."""
    try:
        return json.JSONDecoder().raw_decode(line.partition(REPORT_MARK)[2])[0]
    except ValueError:
        return None


class _Launch:
    def __init__(self, config: Config, job: ForecasterJob, logs: Path) -> None:
        runtime, ranks = config.runtime, job.rank_count() // config.runtime.nodes
        across_machines = runtime.nodes > 1 and runtime.launcher == "srun"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        host = socket.gethostname() if across_machines else "127.0.0.1"
        threads = max(1, usable_cores() // (ranks * (1 if across_machines else runtime.nodes)))
        environment = {"OMP_NUM_THREADS": str(threads)} | dict(os.environ)
        environment |= {
            "BAGUAN_RANK_CONFIG": config.serialised(),
            "BAGUAN_RANK_JOB": job.name,
            "BAGUAN_RANK_PLACE": job.place,
            "BAGUAN_RANK_LOGS": str(logs),
        }
        agent = [
            sys.executable,
            "-P",
            "-m",
            "baguan.flows.launch.node",
            *map(str, (host, port, runtime.nodes, ranks)),
        ]
        if across_machines:
            # Since Slurm 22.05 a step no longer inherits its job's cores, and would get one for all of its ranks.
            cores = os.getenv("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
            share = [f"--nodes={runtime.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cores}"]
            commands = [["srun", *share, "--kill-on-bad-exit", "--unbuffered", *agent]]
        else:
            commands = [[*agent, str(node)] for node in range(runtime.nodes)]
            loopback = socket.if_nameindex()[0][1]
            environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._last_lines: deque[str] = deque(maxlen=200)
        self._crashes: list[str] = []
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._agents = [
            subprocess.Popen(command, env=environment, text=True, errors="replace", start_new_session=True, **pipes)
            for command in commands
        ]
        for process in self._agents:
            threading.Thread(target=self._listen, args=[process], daemon=True).start()

    def _listen(self, process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            self._lines.put(line)
        self._lines.put(None)

    def relay(self, reporter: Reporter) -> dict[str, Any] | None:
        """The files that the leading rank wrote, or None if a rank died first."""
        written, running = None, len(self._agents)
        while running:
            try:
                line = self._lines.get(timeout=0.5)
            except queue.Empty:
                continue
            if line is None:
                running -= 1
                if any(process.poll() for process in self._agents):
                    break
                continue
            match report_in(line):
                case ["error", message]:
                    raise BaguanError(message)
                case ["crash", rank, cause]:
                    self._crashes.append(f"Rank {rank} failed first:\n{cause}")
                case ["written", files]:
                    written = files
                case [("progress" | "curve" | "info" | "warn") as kind, *values]:
                    getattr(reporter, kind)(*values)
                case _:
                    self._last_lines.append(line.rstrip())
        return written

    def cause(self) -> str:
        """The first exception of a rank, or else the signal that torchrun saw, or else the last lines."""
        if self._crashes:
            return self._crashes[0]
        printed = "\n".join(self._last_lines)
        if killed := re.search(r"rank +: (\d+).*\n +exitcode +: -(9|11|6|7)\b", printed):
            name = signal.Signals(int(killed[2])).name
            return f"Rank {killed[1]} got {name}{', as when memory runs out' * (name == 'SIGKILL')}."
        return "\n".join(["The last that was printed:", *printed.splitlines()[-15:]])

    def __enter__(self) -> "_Launch":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an interruption the ranks checkpoint. An agent whose input closes kills its ranks."""
        if kind and not issubclass(kind, Exception):
            for process in self._agents:
                with contextlib.suppress(OSError):
                    print("stop", file=process.stdin, flush=True)
            for process in self._agents:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_CHECKPOINT)
        for process in self._agents:
            with contextlib.suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
            process.wait()
