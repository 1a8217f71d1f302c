"""Raw files: telling their format by content, scanning them, and reading fields from them."""

import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import eccodes
import numpy as np
import xarray as xr

from baguan.tasks.ingest.cf import read_dataset, scan_dataset
from baguan.tasks.ingest.checks import BadField
from baguan.tasks.ingest.fields import Field, Recogniser, Scan
from baguan.tasks.ingest.grib import read_grib, scan_grib

Format = Literal["grib", "netcdf", "zarr", "zip"]

_DATA_SUFFIXES = (".nc", ".nc4", ".netcdf", ".grib", ".grib1", ".grib2", ".grb", ".grb2", ".zip")
UNREADABLE = (OSError, ValueError, RuntimeError, zipfile.BadZipFile, eccodes.CodesInternalError)


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


def _format(head: bytes) -> Format | None:
    if head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")):
        return "netcdf"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    # Bulletin headers may stand before the first message.
    return "grib" if re.search(rb"GRIB...[\x01\x02]", head, re.DOTALL) else None


def open_dataset(location: str | Path, engine: str, **options: Any) -> xr.Dataset:
    # Without dask and without caching, so that only what is indexed is read, and then let go.
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.open_dataset(location, engine=engine, decode_timedelta=True, cache=False, **options)
    dataset.encoding["engine"] = engine
    return dataset


@dataclass(eq=False)
class RawFile:
    """A file or zarr folder, or one `member` of a zip. `token` identifies its content."""

    path: Path
    format: Format
    member: str | None
    token: str
    scan: Scan
    _dataset: xr.Dataset | None = None
    _unpacked: tempfile.TemporaryDirectory | None = None

    @property
    def label(self) -> str:
        return f"{self.path.name}:{self.member}" if self.member else self.path.name

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    def _local(self) -> Path:
        if self.member is None:
            return self.path
        if self._unpacked is None:
            self._unpacked = tempfile.TemporaryDirectory(prefix="baguan-")
            with zipfile.ZipFile(self.path) as archive:
                self._member_path = Path(archive.extract(self.member, self._unpacked.name))
        return self._member_path

    def dataset(self) -> xr.Dataset:
        if self._dataset is None:
            self._dataset = open_dataset(self._local(), "zarr" if self.format == "zarr" else "netcdf4")
        return self._dataset

    def rescan(self, recogniser: Recogniser) -> None:
        try:
            if self.format == "grib":
                self.scan = scan_grib(self._local(), recogniser)
            else:
                self.scan = scan_dataset(self.dataset(), recogniser)
        except UNREADABLE as error:
            self.scan.refuse("", f"cannot be read ({error})")
        finally:
            self.close()

    def read(self, fields: Sequence[Field]) -> Iterator[tuple[Field, np.ndarray]]:
        try:
            if self.format == "grib":
                yield from read_grib(self._local(), fields)
            else:
                yield from read_dataset(self.dataset(), fields)
        except UNREADABLE as error:
            raise BadField(f"{self} cannot be read ({error}). Replace it with a good copy.") from error

    def close(self) -> None:
        if self._dataset is not None:
            self._dataset.close()
        if self._unpacked is not None:
            self._unpacked.cleanup()
        self._dataset = self._unpacked = None


def scan_path(path: Path, recogniser: Recogniser) -> list[RawFile]:
    """The data in a file, without tokens. A stray file gives nothing; a broken one, a scan that says so."""

    def broken(reason: str) -> list[RawFile]:
        return [RawFile(path, "grib", None, "", Scan(problems=[("", reason)]))]

    try:
        found = [RawFile(path, kind, member, "", Scan()) for member, kind in contents_of(path)]
    except UNREADABLE as error:
        return broken(f"cannot be read ({error})")
    if not found and path.suffix.lower() in _DATA_SUFFIXES:
        return broken("is neither GRIB nor NetCDF; it may be a failed download")
    for file in found:
        file.rescan(recogniser)
    return found


def contents_of(path: Path) -> list[tuple[str | None, Format]]:
    if path.is_dir():
        return [(None, "zarr")]
    with path.open("rb") as file:
        kind = _format(file.read(1024))
    if kind != "zip":
        return [(None, kind)] if kind else []
    contents: list[tuple[str | None, Format]] = []
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if (kind := _format(member.read(1024))) in ("grib", "netcdf"):
                    contents.append((name, kind))
    return contents
