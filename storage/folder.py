"""A folder on any fsspec file system, with whole-file writes that are never seen half done."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from baguan.storage.errors import BaguanError, DamagedData
from baguan.storage.fingerprint import canonical_json

PARTIAL_SUFFIX = ".partial"
_BULK_BYTES = 1e6


@dataclass(frozen=True)
class Folder:
    """`url` is an absolute local path or, for example, `s3://bucket/prefix`."""

    url: str

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.locate(name))

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def storage_options(self) -> dict[str, Any]:
        # Cached listings hide what other processes create and delete.
        return {} if self.is_local else {"use_listings_cache": False}

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        protocol = "file" if self.is_local else self.url.partition("://")[0]
        return fsspec.filesystem(protocol, **self.storage_options)

    def locate(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}"

    def require_reachable(self) -> None:
        """A bucket that is absent or closed must not pass for an empty one."""
        if self.is_local:
            return
        from botocore.exceptions import BotoCoreError

        bucket, _, prefix = self.url.partition("://")[2].partition("/")
        try:
            self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=f"{prefix}/", MaxKeys=1)
        except (OSError, BotoCoreError) as error:
            raise BaguanError(
                f"{self.url} cannot be reached ({error}). Check that the bucket exists, and AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY and, for a server of your own, AWS_ENDPOINT_URL."
            ) from None

    def size(self, name: str) -> int | None:
        try:
            # fsspec takes several times as long as the call, and an archive has millions of files.
            return Path(self.locate(name)).stat().st_size if self.is_local else int(self.fs.size(self.locate(name)))
        except FileNotFoundError:
            return None

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def names(self) -> list[str]:
        """The entries directly inside, less unfinished writes."""
        return [name for name in self._entries() if not name.endswith(PARTIAL_SUFFIX)]

    def _entries(self) -> list[str]:
        try:
            paths = self.fs.ls(self.url, detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.locate(name))

    def read_range(self, name: str, start: int, end: int | None) -> bytes:
        """A negative start counts from the end."""
        try:
            return self.fs.cat_file(self.locate(name), start=start, end=end)
        except OSError as error:
            if error.errno == errno.EINVAL:  # S3's answer to a range beyond the end.
                return b""
            raise

    @contextlib.contextmanager
    def ranges_of(self, name: str) -> Iterator[Callable[[int, int | None], bytes]]:
        """As `read_range`, for several ranges. A local file is opened only once."""
        if not self.is_local:
            yield partial(self.read_range, name)
            return
        with Path(self.locate(name)).open("rb") as file:
            size = os.fstat(file.fileno()).st_size

            def read(start: int, end: int | None) -> bytes:
                first, stop, _ = slice(start, end).indices(size)
                file.seek(first)
                return file.read(max(0, stop - first))

            yield read

    def read_json(self, name: str) -> Any:
        """None if the file is absent."""
        try:
            return json.loads(self.read(name))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise DamagedData(f"{self.locate(name)} is damaged. Delete it and run again.") from error

    def write(self, name: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        """`durable` also protects against power loss, at the cost of a flush to disk."""
        if not self.is_local:
            self.fs.pipe_file(self.locate(name), bytes(data))
            return
        with self.replacing(name, durable) as file:
            file.write(data)

    @contextlib.contextmanager
    def replacing(self, name: str, durable: bool) -> Iterator[BinaryIO]:
        """A local file that takes the name only once it is whole."""
        target = Path(self.locate(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        try:
            with unfinished.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
                    # Terabytes that pass through the page cache crowd out the inputs, and slow every write.
                    if file.tell() > _BULK_BYTES and hasattr(os, "posix_fadvise"):
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)

    def put(self, name: str, file: Path) -> None:
        """As `write`, from a file that may be too large for memory."""
        if not self.is_local:
            self.fs.put_file(str(file), self.locate(name))
            return
        with self.replacing(name, durable=True) as target, file.open("rb") as source:
            shutil.copyfileobj(source, target)

    def link(self, name: str, source: "Folder", source_name: str) -> bool:
        """Share another file's bytes, if the file system can and the name is free. Since files are only ever
        replaced whole, neither can then change the other."""
        if not (self.is_local and source.is_local):
            return False
        Path(self.locate(name)).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source.locate(source_name), self.locate(name))
        except OSError:
            return False
        return True

    def write_json(self, name: str, value: Any, *, durable: bool = True) -> None:
        self.write(name, canonical_json(value).encode(), durable=durable)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.locate(name))

    def sizes(self) -> dict[str, int]:
        """The bytes of every file at any depth, by its path from here."""
        start = len(self.url.rstrip("/").rpartition("://")[2]) + 1
        return {path[start:]: int(info["size"]) for path, info in self.fs.find(self.url, detail=True).items()}

    def delete_all(self) -> None:
        if not self.is_local:
            for name in self.sizes():
                self.delete(name)
        elif Path(self.url).exists():
            shutil.rmtree(self.url)

    def sweep(self) -> None:
        """Remove what killed writers left. Only the holder of this folder's lease may call it."""
        for name in self._entries():
            if name.endswith(PARTIAL_SUFFIX):
                self.delete(name)
