"""Running a stage's independent jobs on Dask, through prefect-dask."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

import dask
import distributed
import torch
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectFuture, as_completed, wait
from prefect.states import Cancelled, Completed, Failed
from prefect_dask import DaskTaskRunner

from baguan.flows.launch.pipeline import ManagedPipeline
from baguan.flows.launch.slurm import slurm_workers
from baguan.flows.server.artifacts import ArtifactPublisher
from baguan.flows.server.task_reporter import TaskReporter
from baguan.storage.errors import BaguanError
from baguan.storage.threads import usable_cores
from baguan.tasks.config.schema import Config
from baguan.tasks.core.devices import choose_device
from baguan.tasks.core.failures import message_for
from baguan.tasks.core.interruption import Stopped, stopping_on
from baguan.tasks.core.jobs import Job
from baguan.tasks.core.reporter import Reporter
from baguan.tasks.core.settings import Runtime
from baguan.tasks.core.stages import ON_DEVICE, Stage
from baguan.tasks.ingest.stage import IngestJob

_SECONDS_TO_CHECKPOINT = 25
# A job counts on having its process to itself: first weights come from torch's one generator, and the warning
# filters and the memory budget are the process's too. A user's own worker has several threads by default.
_ONE_JOB_AT_A_TIME = threading.Lock()


class _ShareOfTheMachine(distributed.WorkerPlugin):
    """Gives each local worker its own GPU and its share of the cores, also after a restart."""

    def __init__(self, gpus: list[str], threads: int) -> None:
        self.gpus, self.threads = gpus, threads

    def setup(self, worker: distributed.Worker) -> None:
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[int(str(worker.name)) % len(self.gpus)]
        torch.set_num_threads(self.threads)


def _local_gpus(runtime: Runtime) -> list[str]:
    if choose_device(runtime).type != "cuda":
        return []
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]


def _wants_gpu(runtime: Runtime, stage: Stage) -> bool:
    assert runtime.dask is not None
    has_gpus = bool(_local_gpus(runtime)) if runtime.dask.cluster == "local" else runtime.dask.gpus
    return has_gpus and stage in ON_DEVICE


@contextlib.contextmanager
def task_runner(runtime: Runtime, stage: Stage, jobs: int) -> Iterator[DaskTaskRunner]:
    """A cluster of our own lasts for one stage, and speaks TLS with keys that only its processes have."""
    settings, gpu = runtime.dask, _wants_gpu(runtime, stage)
    assert settings is not None
    cluster: Any
    if settings.cluster == "local":
        gpus = _local_gpus(runtime) if gpu else []
        count = min(jobs, len(gpus) or settings.workers or usable_cores(), settings.workers or jobs)
        cluster = distributed.LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            security=True,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=50,
            resources={"GPU": 1} if gpu else None,
            plugins=[
                _ShareOfTheMachine(gpus, int(os.getenv("OMP_NUM_THREADS") or max(1, usable_cores() // count)))
            ],
        )
    elif settings.cluster == "slurm":
        cluster = slurm_workers(settings.slurm, gpu, min(jobs, settings.workers or 1))
    else:
        _require_workers(settings.cluster, gpu)
        yield DaskTaskRunner(address=settings.cluster)
        return
    with cluster as running:
        # By its address: a flow copies its task runner, and the copy would forget the cluster and start another.
        yield DaskTaskRunner(address=running.scheduler_address, client_kwargs={"security": running.security})


def _require_workers(address: str, gpu: bool) -> None:
    """A task that asks for a resource which no worker has would wait for ever."""
    try:
        with distributed.Client(address, timeout=20, set_as_default=False) as client:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
    except OSError:
        raise BaguanError(f"No Dask scheduler answers at {address}. Check `runtime.dask.cluster`.") from None
    if gpu and not any(worker["resources"].get("GPU") for worker in workers):
        raise BaguanError(
            f"No worker at {address} has a GPU. Start each with `--resources GPU=1`, or unset `gpus`."
        )


def _on_worker(
    config: str, stage: Stage, name: str, publisher: tuple[str, UUID, str | None], stop: str
) -> State[Any]:
    with _ONE_JOB_AT_A_TIME:
        return _run_job(config, stage, name, publisher, stop)


def _run_job(
    config: str, stage: Stage, name: str, publisher: tuple[str, UUID, str | None], stop: str
) -> State[Any]:
    pipeline, asked, ended = ManagedPipeline(Config.deserialised(config)), threading.Event(), threading.Event()
    job = next(job for job in pipeline.jobs(stage) if job.name == name)
    told = distributed.Event(stop, distributed.get_client())

    def watch() -> None:
        while not (ended.wait(1) or asked.is_set()):
            if told.is_set():
                asked.set()

    if told.is_set():
        return Cancelled(message="The run was stopped.")
    threading.Thread(target=watch, daemon=True).start()
    try:
        with stopping_on(asked), ArtifactPublisher(*publisher) as own_publisher:
            reporter = TaskReporter(job, Reporter(), own_publisher, lambda text, *_: text)
            with reporter.ending():
                worked = pipeline.run_job(job, reporter)
    except Stopped:
        return Cancelled(message="The run was stopped, and this task has checkpointed.")
    except Exception as error:
        if (message := message_for(error)) is None:
            raise
        return Failed(message=message)  # Exceptions do not travel back, since no result is stored.
    finally:
        ended.set()
    return Completed() if worked else Completed(name="Cached")


def run_on_cluster(
    config: Config, jobs: Sequence[Job], publisher: ArtifactPublisher
) -> Iterator[tuple[Job, State[Any]]]:
    """Inside a flow whose task runner is Dask's. Gives each job's state as it ends."""
    stop, stage = f"baguan-stop-{secrets.token_hex(8)}", jobs[0].stage
    futures: dict[PrefectFuture[Any], Job] = {}
    last_order: dict[str, list[PrefectFuture[Any]]] = {}
    if gpu := _wants_gpu(config.runtime, stage):
        # A worker whose card does not work must fail, and not go on at a hundredth of the speed.
        config = config.model_copy(update={"runtime": config.runtime.model_copy(update={"device": "cuda"})})
    with dask.annotate(resources={"GPU": 1}) if gpu else contextlib.nullcontext():
        for job in jobs:
            remote: Any = task(name=job.name, task_run_name=job.name, cache_policy=NO_CACHE, persist_result=False)(
                _on_worker
            )
            # A service with a queue gets one partition at a time, so that `in_flight` still holds.
            lane = job.ingest.role if isinstance(job, IngestJob) and job.ingest.source.has_queue else job.name
            arguments = (
                config.serialised(),
                stage,
                job.name,
                (publisher.name, publisher.flow_run, publisher.results),
                stop,
            )
            futures[future := remote.submit(*arguments, wait_for=last_order.get(lane, []))] = job
            last_order[lane] = [future]
    try:
        for future in as_completed(list(futures)):
            future.wait()  # Only this takes the state from the worker; the server learns of it later.
            yield futures[future], future.state
    except BaseException:
        distributed.Event(stop).set()
        wait(list(futures), _SECONDS_TO_CHECKPOINT)
        raise
