"""Claims on storage across processes and machines, with nothing to clear by hand after a crash."""

import contextlib
import random
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Self

from baguan.storage.errors import BaguanError, DamagedData
from baguan.storage.folder import Folder
from baguan.storage.processes import has_ended, this_process

EXPIRY_SECONDS = 120.0


def live_claims(folder: Folder, besides: str = "") -> list[dict[str, Any]]:
    """Those that expired, or whose process died on this machine, are removed."""
    claims = []
    for name in folder.names():
        if name == besides:
            continue
        try:
            claim = folder.read_json(name)
        except DamagedData:
            claim = None  # Emptied by a power cut, which its owner did not survive either.
        if claim and claim["expires"] >= time.time() and not has_ended(claim):
            claims.append(claim)
        else:
            folder.delete(name)
    return claims


class Claim:
    """A uniquely named file that is renewed while its holder lives. Any number can be held at once."""

    def __init__(self, folder: Folder, note: Any = None, expiry_seconds: float = EXPIRY_SECONDS) -> None:
        self._folder, self._note, self._expiry_seconds = folder, note, expiry_seconds
        self._name = f"{uuid.uuid4().hex}.json"
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self._acquire()
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        self._folder.delete(self._name)

    def _write(self) -> None:
        claim = this_process() | {"expires": time.time() + self._expiry_seconds, "note": self._note}
        self._folder.write_json(self._name, claim, durable=False)

    def _acquire(self) -> None:
        self._write()

    def _renew(self) -> None:
        self._write()

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._expiry_seconds / 6):
            # Whatever the file system or its client raises, the next renewal is tried.
            with contextlib.suppress(Exception):
                self._renew()


class Lease(Claim):
    """One holder at a time. A writer adds its claim and then lists the folder. It holds the lease if no other
    live claim is there; otherwise it withdraws and tries again. Of two rivals at least one sees the other, and
    no step needs a rename or a conditional write, so this also holds on S3."""

    def __init__(
        self, folder: Folder, on_wait: Callable[[str], None] | None = None, expiry_seconds: float = EXPIRY_SECONDS
    ) -> None:
        super().__init__(folder, expiry_seconds=expiry_seconds)
        self._on_wait = on_wait

    def check(self) -> None:
        """Call before committing: a writer that stalled for too long has been replaced."""
        if not self._folder.exists(self._name):
            raise BaguanError(
                f"Another run took over {self._folder.url} while this one was stalled. Run the command again."
            )

    def _acquire(self) -> None:
        pause, announced = 0.01, False
        while True:
            self._write()
            if not (rivals := live_claims(self._folder, besides=self._name)):
                return
            self._folder.delete(self._name)
            if self._on_wait and pause > 0.5 and not announced:
                self._on_wait(
                    f"Waiting for process {rivals[0]['pid']} on {rivals[0]['host']}, which does this work."
                )
                announced = True
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
            pause = min(2 * pause, 2.0)

    def _renew(self) -> None:
        if self._folder.exists(self._name):
            self._write()
