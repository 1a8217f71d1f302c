"""Failures that the user can mend, reported as one message without a traceback."""


class BaguanError(Exception):
    """Its message names the cause and the cure."""


class NotReady(BaguanError):
    """Something that an earlier stage makes is not there yet."""


class Unfinished(NotReady):
    def __init__(self, task: str) -> None:
        super().__init__(task)
        self.task = task

    def __str__(self) -> str:
        return f"`{self.task}` has not finished. `baguan run` does it."


class DamagedData(BaguanError):
    """Stored bytes are absent, or differ from what their record says."""


class Missed(BaguanError):
    """A scheduled forecast was not made in time."""


class Refused(BaguanError):
    """A forecast, or what it would start from, is not fit to publish."""


def require_format(found: object, supported: int, what: str) -> None:
    if found not in range(1, supported + 1):
        raise BaguanError(
            f"{what} has format version {found}, and this release reads version {supported}. Upgrade Baguan."
        )
