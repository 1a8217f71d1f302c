"""torchrun for one node: `python -m baguan.flows.launch.node HOST PORT NODES RANKS [NODE]`.

A line on standard input asks the ranks to checkpoint and stop. When it closes, they are killed.
"""

import contextlib
import os
import signal
import socket
import sys
import threading

import psutil
from torch.distributed import TCPStore, run


def _signal_ranks(number: int) -> None:
    for rank in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _obey_parent() -> None:
    while os.read(0, 64):
        _signal_ranks(signal.SIGUSR1)
    _signal_ranks(signal.SIGKILL)
    os._exit(1)


def main(host: str, port: str, nodes: str, ranks: str, node: str | None = None) -> None:
    node = node or os.environ["SLURM_NODEID"]
    threading.Thread(target=_obey_parent, daemon=True).start()
    if node == "0" and host == "127.0.0.1":
        # torchrun's store would listen on every interface, whatever its address. It shares this one instead.
        listener = socket.create_server((host, int(port))).detach()
        _store = TCPStore(
            host, int(port), is_master=True, multi_tenant=True, master_listen_fd=listener, wait_for_workers=False
        )
    places = [f"--nnodes={nodes}", f"--nproc-per-node={ranks}", f"--node-rank={node}"]
    program = ["--no-python", sys.executable, "-P", "-u", "-m", "baguan.flows.launch.rank"]
    run.main([*places, f"--master-addr={host}", f"--master-port={port}", *program])


if __name__ == "__main__":
    main(*sys.argv[1:])
