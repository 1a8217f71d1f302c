import threading
import time

import pytest

from baguan.storage.threads import in_background, overlapped


def test_background_work_keeps_its_order_and_is_finished_when_the_block_fails():
    done, released = [], threading.Event()
    with pytest.raises(KeyError), in_background(4) as later:
        for number in range(3):
            later(lambda number=number: released.wait() and done.append(number))
        assert done == []
        released.set()
        raise KeyError
    assert done == [0, 1, 2]


def test_a_failure_of_the_last_background_work_is_raised():
    with pytest.raises(ZeroDivisionError), in_background(4) as later:
        later(lambda: 1 / 0)


def test_calls_that_wait_overlap():
    together = threading.Barrier(8, timeout=20)

    def call(number):
        time.sleep(0.002) if number < 2 else together.wait()
        return -number

    assert overlapped(call, range(10)) == [-number for number in range(10)]
