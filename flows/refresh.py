"""Which times a refresh brings an archive up to."""

from baguan.flows.pipeline import Pipeline
from baguan.storage.periods import Period
from baguan.storage.zarr_layout import ORIGIN
from baguan.tasks.ingest.stage import Ingest


def refresh_of(pipeline: Pipeline, role: str) -> Ingest | None:
    """The config's periods and all that follows them, as far as the source has got. None if it has nothing."""
    ingest, period = pipeline.ingests[role], pipeline.needed_periods[role]
    latest = ingest.source.latest(pipeline.channels)
    if latest is None:
        return None
    since = Period.parse(pipeline.config.refresh.since).spans
    start = since[0][0] if since else period.spans[-1][1]
    if start <= latest:
        period |= Period(((start, latest + 1),))
    period &= Period(((ORIGIN, latest + 1),))
    if not len(period.times(ingest.step_hours)):
        return None
    return pipeline.ingest_of(role, period, list(ingest.wanted), allow_gaps=True, refreshing=True)
