"""The report stage: one self-contained HTML page."""

import json
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from baguan.storage.archive import STATIC_TIME
from baguan.storage.periods import format_time
from baguan.tasks.forecast.model_files import CURVE, load_forecaster
from baguan.tasks.forecast.rollout import rollout
from baguan.tasks.jobs import OutputJob
from baguan.tasks.report.numbers import rounded
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage
from baguan.tasks.statistics.stage import LEAD_HOURS
from baguan.tasks.superres.stage import SuperresJob
from baguan.tasks.training.samples import starts_with_targets
from baguan.tasks.training.stage import ForecasterJob
from baguan.tasks.verify.stage import ScorecardJob, read_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT, MAP = "report.html", "map.png"
_SCORECARD_LEADS = (6, 12, 24, 48, 72, 120, 168, 240)


class ReportJob(OutputJob):
    def __init__(
        self, scorecard: ScorecardJob, superres: Sequence[SuperresJob], forecasters: Sequence[ForecasterJob]
    ) -> None:
        super().__init__(scorecard.root, Stage.REPORT)
        self.scorecard, self.superres, self.forecasters = scorecard, superres, forecasters
        self.experiment = forecasters[0].experiment

    def _facts(self) -> dict[str, str]:
        experiment = self.experiment
        facts = {
            f"{ingest.role.capitalize()} source": f"{ingest.source.identity()['source']}: {ingest.archive.grid}"
            for ingest in (experiment.fine, experiment.coarse)
            if ingest
        }
        facts["Statics"] = ", ".join(channel.name for channel in experiment.statics) or "none"
        return facts | {
            f"Period: {name}": str(period) for name, period in vars(experiment.periods).items() if period
        }

    def inputs(self) -> dict[str, Any]:
        models = {job.name: job.output.digest() for job in (*self.superres, *self.forecasters)}
        return {"scores": self.scorecard.output.digest(), "models": models, "facts": self._facts()}

    def _map(self) -> "Figure":
        """The forecast from the first start of the scored period, a day ahead or as far as the period goes."""
        from baguan.tasks.report.maps import forecast_map

        experiment, channels = self.experiment, self.experiment.channels
        truth = experiment.real(self.scorecard.scored[0].period)
        steps = next(steps for steps in (4, 3, 2, 1, 0) if not steps or len(starts_with_targets(truth, steps)))
        start = starts_with_targets(truth, steps)[:1] if steps else truth.times[:1]
        model = load_forecaster(self.forecasters[-1].output, experiment.runtime).model
        index = next((i for name in ("t2m", "msl", "z_500") for i, c in enumerate(channels) if c.name == name), 0)
        analysis = forecast = truth.read(start + LEAD_HOURS * steps, slice(index, index + 1))[0, 0]
        for state in rollout(model, truth.read(start), start, steps):
            forecast = state[0, index].cpu().numpy().copy()
        analysis = np.where(np.isnan(forecast), np.nan, analysis)
        masks = [channel for channel in experiment.statics if channel.name == "lsm"]
        land = experiment.fine.archive.read(masks[0], [STATIC_TIME])[0] if masks else None
        title = f"{channels[index].variable.long_name}, {LEAD_HOURS * steps} h after {format_time(start[0])} UTC"
        title += " (simulated data)" if experiment.data_label == "simulated" else ""
        return forecast_map(analysis, forecast, channels[index], experiment.grid, land, title)

    def build(self, reporter: Reporter) -> None:
        from baguan.tasks.report import figures  # Matplotlib takes a second to import.

        scores = read_scores(self.scorecard)
        rmse = scores[scores.metric == "rmse"].set_index(["model", "variable", "lead_hours"]).value.to_dict()
        channels, skill = self.experiment.channels, {}
        for done, channel in enumerate(channels, start=1):
            own = scores[(scores.variable == channel.name) & (scores.lead_hours > 0)]
            skill[channel.name] = figures.data_url(figures.skill_curves(own, channel.variable.units))
            reporter.progress(done, len(channels))
        curves = {job.name: json.loads(job.output.read(CURVE)) for job in self.forecasters}
        settings = {
            "forecaster": self.forecasters[0].settings.model_dump(mode="json"),
            "superres": {job.channel.name: job.settings.model_dump(mode="json") for job in self.superres},
        }
        picture = self._map()
        self.output.write(MAP, figures.png(picture))
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        environment.filters["rounded"] = rounded
        template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        page = environment.from_string(template).render(
            channels=channels,
            rmse=rmse,
            leads=[lead for lead in _SCORECARD_LEADS if lead in set(scores.lead_hours)],
            has_superres=bool(self.superres),
            skill=skill,
            map=figures.data_url(picture),
            training=figures.data_url(figures.training_curves(curves)),
            simulated=self.experiment.data_label == "simulated",
            period=scores.period.iloc[0],
            starts=int(scores[scores.model == "forecaster"].starts.max()),
            mean_only=(scores.climatology == "mean only").any(),
            facts=self._facts(),
            settings=json.dumps(settings, indent=2),
        )
        self.output.write(REPORT, page.encode())
