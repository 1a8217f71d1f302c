import subprocess
import sys
import threading
import time

import pytest
import torch

from baguan.storage.checkpoints import Checkpoints
from baguan.storage.errors import BaguanError, DamagedData
from baguan.storage.folder import Folder
from baguan.storage.lease import Lease
from baguan.storage.outputs import Output


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path))


def test_a_lease_has_one_holder_at_a_time(folder):
    inside, most = [], []

    def work():
        with Lease(folder):
            inside.append(1)
            time.sleep(0.01)
            most.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert most == [1] * 6 and not folder.names()


def test_a_dead_holder_is_not_waited_for(folder):
    script = (
        "import os; from baguan.storage.lease import Lease, Folder\n"
        f"with Lease(Folder({folder.url!r})): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script], check=False)
    (dead,) = folder.names()
    with Lease(folder, on_wait=pytest.fail):
        assert dead not in folder.names()


def test_a_holder_on_another_host_is_waited_for_until_it_expires(folder):
    expires = time.time() + 0.3
    folder.write_json("other.json", {"host": "elsewhere", "pid": 1, "started": 0, "expires": expires})
    with Lease(folder):
        assert time.time() >= expires


def test_a_replaced_holder_may_not_commit(folder):
    with Lease(folder) as lease:
        folder.delete(folder.names()[0])
        with pytest.raises(BaguanError, match="took over"):
            lease.check()


def test_a_truncated_checkpoint_gives_way_to_the_one_before(folder, tmp_path):
    checkpoints, warnings = Checkpoints(folder), []
    for step in (1, 2, 3):
        checkpoints.save(step, {"weight": torch.full((9,), step)}, {"step": step})
    assert len(folder.names()) == 2
    newest = tmp_path / folder.names()[-1]
    newest.write_bytes(newest.read_bytes()[:-5])
    tensors, notes = checkpoints.latest(warnings.append)
    assert notes["step"] == 2 and tensors["weight"][0] == 2 and len(warnings) == 1


def test_an_output_is_done_only_while_committed_and_intact(folder, tmp_path):
    output = Output(folder, "task")
    output.write("result", b"right")
    assert output.manifest() is None
    output.commit({})
    assert output.read("result") == b"right"
    (tmp_path / "result").write_bytes(b"wrong")
    with pytest.raises(DamagedData):
        output.read("result")
    assert output.manifest() is None
