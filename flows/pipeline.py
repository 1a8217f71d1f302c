"""The graph of jobs that a configuration describes. Nothing here needs Prefect."""

import contextlib
import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from baguan.flows import recipes
from baguan.flows.config import Config
from baguan.flows.evaluation import scorecard_of, verification_of
from baguan.flows.project import project_of
from baguan.flows.ranks import ranks_a_node, train_on_ranks
from baguan.flows.reasons import settings_of
from baguan.flows.recipes import Recipe
from baguan.flows.secrets import load_secret
from baguan.storage.errors import BaguanError, NotReady
from baguan.storage.fingerprint import fingerprint
from baguan.storage.folder import Folder
from baguan.storage.lease import Claim
from baguan.storage.outputs import Output
from baguan.storage.periods import Period
from baguan.storage.usage import Uses, reading
from baguan.storage.variables import Channel
from baguan.tasks.experiment import Experiment
from baguan.tasks.forecast.model_files import WEIGHTS
from baguan.tasks.ingest.fields import Recogniser
from baguan.tasks.ingest.refresh import Refresh
from baguan.tasks.ingest.source import Surroundings
from baguan.tasks.ingest.sources import open_source
from baguan.tasks.ingest.stage import Ingest, wanted_fields
from baguan.tasks.jobs import Job, OutputJob
from baguan.tasks.observations.stage import ObservationJob
from baguan.tasks.report.stage import MAP, REPORT, ReportJob
from baguan.tasks.reporter import Reporter
from baguan.tasks.stages import Stage, stages_until
from baguan.tasks.statistics.stage import Statistics, StatisticsJob
from baguan.tasks.superres.stage import SuperresJob, TrunkJob
from baguan.tasks.superres.synthesis import Synthesis, SynthesisJob
from baguan.tasks.training.ancestor_copies import AncestorCopies
from baguan.tasks.training.lineage import Ancestor, place_of
from baguan.tasks.training.stage import ForecasterJob, Groundwork
from baguan.tasks.verify.scorecard import SCORES, ScorecardJob
from baguan.tasks.verify.verification import Verification

_GARBAGE_BYTES = 50e6


class Pipeline:
    def __init__(self, config: Config, *, read_only: bool = False) -> None:
        self.root, self.read_only = Folder(config.root.rstrip("/")), read_only
        self.root.require_reachable()
        self.project = project_of(config)
        self.config = config.model_copy(update={"name": self.project.name})
        self.periods = config.periods.parsed()
        self.channels = config.channels()

    @property
    def scratch(self) -> Path:
        if self.config.scratch:
            return Path(self.config.scratch)
        if self.root.is_local:
            return Path(self.root.url) / "scratch"
        return platformdirs.user_cache_path("baguan") / fingerprint(self.root.url)

    def surroundings(self, role: str) -> Surroundings:
        recogniser, step = Recogniser(self.config.catalogue()), self.config.step_hours
        around = Surroundings(role, self.root, self.scratch, recogniser, {}, step, load_secret, self.read_only)
        return replace(around, project=self.project, folder=str(Path(self.config.file).parent))

    def ingest_of(
        self, role: str, period: Period, channels: Sequence[Channel], allow_gaps: bool, refreshing: bool = False
    ) -> Ingest:
        config = self.config
        settings = getattr(config, role).model_copy(update={"allow_gaps": allow_gaps})
        times = period.times(config.step_hours)
        if not len(times):
            raise BaguanError(f"`periods` holds no {config.step_hours}-hourly time for the {role} source.")
        around = replace(self.surroundings(role), wanted=wanted_fields(channels, times), refreshing=refreshing)
        return (Refresh if refreshing else Ingest)(open_source(settings, around), around, allow_gaps)

    @cached_property
    def needed_periods(self) -> dict[str, Period]:
        """Of each source that the configuration has and needs."""
        periods, config = self.periods, self.config
        held_out = periods.validation | periods.test
        if config.recipe == "baguan":
            needs = {"coarse": periods.train | held_out}
            if config.baguan.uses_fine_source:
                needs = {"coarse": needs["coarse"] | periods.superres, "fine": periods.superres | held_out}
        else:
            needs = {
                "coarse": periods.superres | held_out | periods.synthetic,
                "fine": periods.superres | held_out | periods.train,
            }
            if not (config.coarse and config.fine):
                needs = {"coarse": needs["coarse"] | periods.train, "fine": needs["fine"] or periods.synthetic}
        return {role: period for role, period in needs.items() if period and getattr(config, role)}

    @cached_property
    def ingests(self) -> dict[str, Ingest]:
        config, ingests = self.config, {}
        for role, period in self.needed_periods.items():
            statics = config.static_channels() if role in ("fine", config.forecast_role) or not config.fine else ()
            ingests[role] = self.ingest_of(
                role, period, [*self.channels, *statics], getattr(config, role).allow_gaps
            )
        return ingests

    @property
    def uses(self) -> Uses:
        return Uses(self.project.folder(self.root))

    def in_use(self) -> Claim:
        """While this is held, a refresh replaces none of the times that the run reads, and nothing is cleaned."""
        self.project.register(self.root)
        for place in self.inherited_places():
            self.uses.record(place, {})
        if location := self.config.start_from:
            (copies := AncestorCopies(self.root)).keep(location, copies.find(location))
        periods = {self.ingests[role].archive.folder.name: period for role, period in self.needed_periods.items()}
        return reading(self.root, self.project.config, periods)

    def inherited_places(self) -> list[str]:
        """Of the model of `start_from`, should it lie under this root, and of this root's copy of it."""
        location, copies = self.config.start_from, AncestorCopies(self.root)
        return [place_of(location), copies.place(copies.find(location))] if location else []

    def run_job(self, job: Job, reporter: Reporter) -> bool:
        """As `Job.run`, leaving a record for `plan`, `check` and `clean`."""
        if isinstance(job, OutputJob):
            self.uses.record(job.place, {"settings": settings_of(job, self.config), "inputs": job.decided_by})
        elif isinstance(job, SynthesisJob) and job is job.synthesis.jobs[0]:
            self.uses.record(f"archives/{job.synthesis.archive.folder.name}", {})
        if isinstance(job, ForecasterJob) and self.ranks_of(job) > 1:
            job.delegate = partial(train_on_ranks, self.config)
        held, worked = psutil.Process().memory_info().rss, job.run(reporter)
        if psutil.Process().memory_info().rss > held + _GARBAGE_BYTES:
            gc.collect()  # A few objects in a cycle can hold gigabytes, which Python's collector does not weigh.
        return worked

    def ranks_of(self, job: ForecasterJob) -> int:
        return self.config.runtime.nodes * ranks_a_node(self.config, job.optimisation.batch)

    def obstacle(self, stage: Stage) -> str | None:
        """Why the configuration cannot reach a stage."""
        if stage == Stage.INGEST:
            return None
        if not getattr(self.config, self.config.forecast_role):
            return f"a `{self.config.forecast_role}` source"
        needed = ["train"] if stage == Stage.STATISTICS else ["train", "validation"]
        if stage in (Stage.EVALUATE, Stage.REPORT):
            needed.append(self.config.evaluate.period)
        if absent := [name for name in needed if not getattr(self.periods, name)]:
            return f"`periods.{absent[0]}`"
        if stage != Stage.STATISTICS and self.periods.synthetic and not self.config.coarse:
            return "a `coarse` source for `periods.synthetic`"
        if stage != Stage.STATISTICS and all(channel.variable.output_only for channel in self.channels):
            return "a variable that is an input, and not only an output"
        return None

    @cached_property
    def experiment(self) -> Experiment:
        config = self.config
        return Experiment(
            root=self.root,
            channels=self.channels,
            statics=config.static_channels(),
            periods=self.periods,
            fine=self.ingests[config.forecast_role],
            coarse=self.ingests.get("coarse") if config.recipe == "baguanhr" else None,
            seed=config.seed,
            runtime=config.runtime,
        )

    @cached_property
    def ancestor(self) -> Ancestor | None:
        if not self.config.start_from:
            return None
        ancestor = AncestorCopies(self.root).find(self.config.start_from)
        ancestor.require_fit(self.config.recipe, self.experiment)
        return ancestor

    @cached_property
    def statistics(self) -> Statistics:
        jobs = [StatisticsJob(self.experiment, channel) for channel in self.channels]
        for job in jobs:
            if self.ancestor and (kept := self.ancestor.made_with(job.name)):
                job.adopt(*kept)
        return Statistics(self.experiment, jobs)

    @cached_property
    def _regional_statistics(self) -> Statistics | None:
        """Models on the fine grid learn from the dates that both sources have."""
        if self.config.recipe != "baguan" or not self.config.baguan.uses_fine_source:
            return None
        fine = replace(
            self.experiment, fine=self.ingests["fine"], periods=replace(self.periods, train=self.periods.superres)
        )
        return Statistics(fine, [StatisticsJob(fine, channel, "regional_") for channel in self.channels])

    @cached_property
    def superres(self) -> list[SuperresJob]:
        settings, jobs = self.config.superres, []
        trunk = TrunkJob(self.statistics, settings.of_trunk()) if settings.trunk_steps else None
        for index, channel in enumerate(self.channels if self.experiment.coarse else ()):
            job = SuperresJob(self.statistics, index, settings.of(channel), trunk)
            kept = self.ancestor.made_with(job.name) if self.ancestor else None
            jobs.append((SuperresJob.finished_before(self.statistics, *kept) if kept else None) or job)
        return jobs

    @property
    def trunk(self) -> TrunkJob | None:
        return next((job.trunk for job in self.superres if job.trunk), None)

    @cached_property
    def synthesis(self) -> Synthesis | None:
        wanted = self.periods.synthetic and self.experiment.coarse
        return Synthesis(self.experiment, self.superres, self.config.synthesis) if wanted else None

    @cached_property
    def recipe(self) -> Recipe:
        groundwork = Groundwork(self.config.forecaster, self.statistics, self.superres, self.ancestor)
        if self.config.recipe == "baguan":
            return recipes.baguan(self.config, groundwork, self._regional_statistics)
        return recipes.baguan_hr(self.config, groundwork, self.synthesis)

    @property
    def forecasters(self) -> dict[str, ForecasterJob]:
        return {job.name: job for job in self.recipe.jobs}

    @cached_property
    def verification(self) -> Verification:
        return verification_of(self.config, self.experiment, self.scratch)

    @property
    def observations(self) -> list[ObservationJob]:
        settings = self.config.evaluate
        if self.obstacle(Stage.EVALUATE) or not (settings.stations or settings.cyclones):
            return []
        return [job for job in (self.verification.stations, self.verification.best_tracks) if job]

    @cached_property
    def scorecard(self) -> ScorecardJob:
        return scorecard_of(self.config, self.recipe, self.statistics, self.superres, self.verification)

    @cached_property
    def report(self) -> ReportJob:
        own = ("baguan",) if self.config.recipe == "baguan" else ("superres", "synthesis")
        shown = self.config.model_dump(mode="json", include={"recipe", "seed", "forecaster", "output_only", *own})
        shown["boundary"] = {"width": self.config.boundary.width}
        shown["evaluate"] = self.config.evaluate.model_dump(
            mode="json", exclude={"baselines", "stations", "cyclones"}
        )
        trainings = [*self.forecasters.values(), *filter(None, [self.trunk]), *self.superres]
        return ReportJob(self.scorecard, trainings, shown, list(self.studies().values()))

    def studies(self) -> dict[str, Output]:
        """By place, the newest result of each study that was made of these very settings."""
        notes = {place: self.uses.note(place) for place in self.uses.places() if place.startswith("report/study_")}
        own = [
            (note["at"], note["inputs"]["study"], place)
            for place, note in notes.items()
            if note and note["inputs"]["config"] == self.config.digest()
        ]
        newest = {name: place for _, name, place in sorted(own) if Output(self.root / place, name).manifest()}
        return {place: Output(self.root / place, f"study {name}") for name, place in sorted(newest.items())}

    def waves(self, stage: Stage) -> list[list[Job]]:
        """The stage's jobs in groups. Those of a group need only the groups before it."""
        waves: Sequence[Sequence[Job | None]]
        match stage:
            case Stage.INGEST:
                # Each source is tried early, so that a refusal does not wait behind weeks of the other's downloads.
                queues = [ingest.jobs for ingest in self.ingests.values()]
                rest = [job for jobs in queues for job in jobs[1:]]
                early, late = ([j for j in self.observations if j.needs_analyses == x] for x in (False, True))
                waves = [[*(jobs[0] for jobs in queues), *early, *rest], late]
            case Stage.STATISTICS:
                regional = self._regional_statistics
                waves = [[*self.statistics.jobs, *(regional.jobs if regional else ())]]
            case Stage.SUPERRES:
                waves = [[self.trunk], self.superres]
            case Stage.SYNTHESIS:
                waves = [self.synthesis.jobs] if self.synthesis else []
            case Stage.EVALUATE:
                card = self.scorecard
                scored = [job for one in (card, *card.others) for job in one.scored]
                waves = [
                    list(self.verification.percentiles.values()),
                    [*scored, card.analysis],
                    card.others,
                    [card],
                ]
            case Stage.REPORT:
                waves = [[self.report]]
            case _:
                waves = [[job for job in self.recipe.jobs if job.stage == stage]]
        return [jobs for wave in waves if (jobs := [job for job in wave if job])]

    def jobs(self, stage: Stage) -> list[Job]:
        return [job for wave in self.waves(stage) for job in wave]

    def outputs(self, until: Stage | None = None) -> dict[str, str | None]:
        """Where each output is or will be. A path is None until the inputs that decide it exist."""
        places: dict[str, tuple[Stage, Any]] = {
            "synthetic": (Stage.SYNTHESIS, lambda: self.synthesis and self.synthesis.archive.data.url),
            "forecaster": (
                Stage.ROLLOUT,
                lambda: self.recipe.final.output.folder.locate(WEIGHTS),
            ),
            "scores": (Stage.EVALUATE, lambda: self.scorecard.output.folder.locate(SCORES)),
            "map": (Stage.REPORT, lambda: self.report.output.folder.locate(MAP)),
            "report": (Stage.REPORT, lambda: self.report.output.folder.locate(REPORT)),
        }
        outputs: dict[str, str | None] = dict.fromkeys(["coarse", "fine", *places])
        outputs |= {role: ingest.archive.data.url for role, ingest in self.ingests.items()}
        for name, (stage, locate) in places.items():
            with contextlib.suppress(NotReady):
                outputs[name] = locate() if stage in stages_until(until) and not self.obstacle(stage) else None
        return outputs
