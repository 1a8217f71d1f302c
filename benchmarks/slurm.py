"""`baguan submit` against a real Slurm of two nodes on this machine's loopback, through a worker's walltime and a
requeue of the training. The data are the tests' simulated fields. Fails unless all three jobs complete.

    sudo apt-get install slurmctld slurmd slurm-client munge
    sudo .venv/bin/python benchmarks/slurm.py FOLDER
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import tiny

CONFIG = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
JobCompType=jobcomp/filetxt
JobCompLoc={folder}/ended.txt
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=32000
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=32000
PartitionName=all Nodes=a,b Default=YES
"""


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[None]:
    (folder / "state").mkdir(parents=True)
    host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    (key := folder / "munge.key").touch(0o600)
    key.write_bytes(os.urandom(128))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    daemons = [
        subprocess.Popen(["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files], **quiet)
    ]
    try:
        tiny.wait_for((folder / "munge.socket").exists)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "a"], ["slurmd", "-D", "-N", "b"]):
            daemons.append(subprocess.Popen(command, **quiet))
        tiny.wait_for(lambda: output("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", 60)
        yield
    finally:
        output("scancel", "--me")
        time.sleep(3)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, started = parser.parse_args().folder.resolve(), time.monotonic()
    project = tiny.Project.create(folder / "project")
    os.chdir(project.folder)
    os.environ |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"PREFECT_HOME": str(folder / "prefect"), "OMP_NUM_THREADS": "1"}
    workers = {"cores": 1, "memory": "2GB", "walltime": "00:01:00", "scheduler_options": {"host": "127.0.0.1"}}
    workers["worker_extra_args"] = ["--host", "127.0.0.1", "--no-dashboard"]
    runtime = {"nodes": 2, "checkpoint_seconds": 2, "dask": {"cluster": "slurm", "slurm": workers}}
    changes = ["variables=[t2m,z_500]", "forecaster.partitions=2"]
    changes += [
        "superres.overrides.t2m.steps=5000",
        "forecaster.finetune.steps=300",
        f"runtime={json.dumps(runtime)}",
    ]
    # Two partitions need two months, and pre-training reads only the real ones.
    tiny.simulated_dataset(tiny.FINE, ["2024-02-01/2024-02-02"]).to_netcdf("fine/february.nc")
    changes += ["periods={train: [2024-01-01/2024-01-10, 2024-02-01/2024-02-02], superres: 2024-01-01/2024-01-10}"]
    project.run(*changes[:1], changes[-1], until="statistics")
    with slurm(folder / "slurm"):
        queued = tiny.baguan("submit", project.config, "--gpus-per-node=0", *(f"--set={one}" for one in changes))
        print(queued.stdout, queued.stderr, flush=True)
        jobs = dict(re.findall(r"(\w+) +job (\d+)", queued.stdout))

        def is_over() -> bool:
            return not output("squeue", "--noheader")

        tiny.wait_for(lambda: any(project.folder.glob("work/finetune/*/checkpoints/*")) or is_over(), 1200)
        output("scancel", "--batch", "--signal=USR1", jobs["train"])  # As Slurm does before the time limit.
        tiny.wait_for(is_over, 1200)
    ended = re.findall(r"JobId=(\d+) .* Name=(\S+) JobState=(\w+)", (folder / "slurm/ended.txt").read_text())
    print(*(" ".join(one) for one in ended), f"{(time.monotonic() - started) / 60:.1f} minutes", sep="\n")
    last = {job: state for job, _, state in ended}
    checks = {
        "all three jobs completed": all(last[job] == "COMPLETED" for job in jobs.values()),
        "a worker reached its walltime": "TIMEOUT" in last.values(),
        "the training resumed after a requeue": "Resumed at step" in Path(f"slurm-{jobs['train']}.out").read_text(),
        "there is a report": any(project.folder.glob("work/report/*/*.html")),
    }
    if failed := [name for name, holds in checks.items() if not holds]:
        sys.exit(f"Not so: {', '.join(failed)}")


if __name__ == "__main__":
    main()
