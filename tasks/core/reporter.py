"""How a job tells of its progress, whoever listens."""


class Reporter:
    """Receives a job's progress. This base class drops it."""

    def progress(self, done: int, total: int, note: str = "") -> None:
        pass

    def curve(self, rows: list[list[float]]) -> None:
        """A training's rows so far: the step, the training loss and the validation loss."""

    def info(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass
