"""A pipeline with the services that the flows add: Prefect's secrets, and torchrun."""

from pathlib import Path

from baguan.flows.launch.torchrun import train_on_ranks
from baguan.flows.server.secrets import load_secret
from baguan.tasks.core.jobs import OutputJob
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.graph.findings import FINDINGS, findings_for
from baguan.tasks.graph.pipeline import Pipeline
from baguan.tasks.training.stage import ForecasterJob


class ManagedPipeline(Pipeline):
    def secret(self, name: str) -> dict[str, str]:
        return load_secret(name)

    def build(self, job: OutputJob, reporter: Reporter) -> None:
        if isinstance(job, ForecasterJob) and job.rank_count() > 1:
            logs = (Path(self.root.url) if self.root.is_local else self.scratch) / "logs" / job.place
            job.output.folder.write_json(FINDINGS, findings_for(job, self.recipe))
            train_on_ranks(self.config, job, logs, reporter)
            job.output.folder.delete(FINDINGS)
        else:
            job.build(reporter)
