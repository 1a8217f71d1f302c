"""What a refresh does: which times it brings an archive up to, and the promoted model's forecast and scores."""

from baguan.storage.periods import ORIGIN, Period
from baguan.tasks.forecast.cycles import CycleJob
from baguan.tasks.forecast.promotion import own_promotions, require_none_lost
from baguan.tasks.graph.forecast import Options, forecasting_of
from baguan.tasks.graph.models import PROMOTED
from baguan.tasks.graph.pages import page_of
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.ingest.stage import Ingest
from baguan.tasks.verify.operational import OperationalScoreJob
from baguan.tasks.verify.operational_sites import SiteReports


def refresh_of(pipeline: Pipeline, role: str) -> Ingest | None:
    """The config's periods and all that follows them, as far as the source has got. None if it has nothing."""
    ingest, period = pipeline.ingests[role], pipeline.recipe.needed_periods()[role]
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
    return pipeline.ingest_of(role, period, list(ingest.wanted), refreshing=True)


def operations_of(pipeline: Pipeline) -> tuple[CycleJob, OperationalScoreJob] | None:
    """None until a model has been promoted."""
    if not (promotions := own_promotions(pipeline.root, pipeline.project)).history():
        require_none_lost(pipeline.root, pipeline.project)
        return None
    pipeline.project.register(pipeline.root)
    forecasting, config = forecasting_of(pipeline, Options(model=PROMOTED), pipeline.scratch), pipeline.config
    trained_on = pipeline.ingests.get(config.forecast_role)
    baselines = {
        name: one.open_data(name) for name, one in config.evaluate.baselines.items() if one.source == "opendata"
    }
    files = (
        config.calibration,
        stations if (stations := config.evaluate.stations) and stations.source == "csv" else None,
    )
    patterns = [pattern for one in files if one for pattern in one.paths]
    sites = SiteReports(patterns, forecasting) if patterns else None
    return (
        CycleJob(
            forecasting,
            config.operations,
            promotions.folder,
            lambda *made: page_of(pipeline, forecasting, {}).write_html(*made),
        ),
        OperationalScoreJob(promotions.folder, forecasting.conditions, trained_on, baselines, sites),
    )
