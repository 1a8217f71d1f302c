"""The kinds of source, by the name that a config gives them."""

from typing import Any

from baguan.tasks.ingest.files import FilesSource
from baguan.tasks.ingest.services.cds import CdsSource
from baguan.tasks.ingest.services.mars import MarsSource
from baguan.tasks.ingest.services.ncar import NcarSource
from baguan.tasks.ingest.services.opendata import OpenDataSource
from baguan.tasks.ingest.services.zarr_store import ZarrSource
from baguan.tasks.ingest.simulated import SimulatedSource
from baguan.tasks.ingest.source import Source, Surroundings

_KINDS: dict[str, type[Source]] = {
    "files": FilesSource,
    "cds": CdsSource,
    "mars": MarsSource,
    "opendata": OpenDataSource,
    "zarr": ZarrSource,
    "ncar": NcarSource,
    "simulated": SimulatedSource,
}
CREDITS = {
    "files": "data from files, under their provider's terms",
    "cds": "modified Copernicus Climate Change Service information (ERA5)",
    "mars": "modified ECMWF data, under the MARS licence",
    "opendata": "modified ECMWF open data (CC BY 4.0)",
    "zarr": "data from a zarr store, under its provider's terms; for ERA5, those of Copernicus",
    "ncar": "modified ECMWF data from NSF NCAR's data set d113001",
    "simulated": "simulated data, which is not weather",
}


def open_source(settings: Any, surroundings: Surroundings) -> Source:
    return _KINDS[settings.source](settings, surroundings)
