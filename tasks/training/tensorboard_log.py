"""Training metrics as TensorBoard event files."""

import io
import time

from tensorboard.compat.proto.event_pb2 import Event

from baguan.storage.folder import Folder


class TensorBoardLog:
    """Each flush writes a new, whole file, since S3 cannot append."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._events: list[Event] = []

    def add(self, step: int, values: dict[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._events.append(event)

    def flush(self) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter  # Slow to import.

        if not self._events:
            return
        content = io.BytesIO()
        writer = RecordWriter(content)
        for event in self._events:
            writer.write(event.SerializeToString())
        # TensorBoard reads files in the order of their names.
        self.folder.write(f"events.out.tfevents.{time.time_ns()}", content.getvalue(), durable=False)
        self._events = []
