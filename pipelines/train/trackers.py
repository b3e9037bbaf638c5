"""`log.to`: a run's events, sent to Weights & Biases or MLflow. No tracker can stall or end training."""

import json
import logging
import queue
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..runtime.config import dotted
from ..runtime.errors import InputError, Stopped, first_line
from ..runtime.files import atomic
from ..runtime.job import Job
from ..runtime.libraries import is_installed
from ..runtime.run_files import TRACKING
from .events import Callback, Event
from .settings import RunConfig

log = logging.getLogger(__name__)

SECONDS_TO_FINISH = 30


class WeightsAndBiases:
    """A tracked run in Weights & Biases."""

    def __init__(self, config: RunConfig, run_id: str | None) -> None:
        import wandb

        self.run_id = run_id or secrets.token_hex(8)
        self._run = wandb.init(
            project=config.log.project,
            name=config.out.name,
            id=self.run_id,
            resume="allow",
            reinit="create_new",  # the caller may have a run of its own
            dir=config.out,
            config=config.flat(),
            settings=wandb.Settings(console="off", save_code=False, disable_git=True, quiet=True),
        )
        # Its own step may only rise, and a killed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=int(error is not None and not isinstance(error, Stopped)))


class MLflow:
    """A tracked run in MLflow."""

    def __init__(self, config: RunConfig, run_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient()
        if run_id:
            client.update_run(run_id, "RUNNING")
        else:  # its parameters cannot change, so they stay those of the run's start
            found = client.get_experiment_by_name(config.log.project)
            experiment = found.experiment_id if found else client.create_experiment(config.log.project)
            run_id = client.create_run(experiment, run_name=config.out.name).info.run_id
            client.log_batch(run_id, params=[Param(key, str(x)) for key, x in config.flat().items()])
        self.run_id: str = run_id

    def log(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_name(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)

    def finish(self, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED"
        self._client.set_terminated(self.run_id, status)


Tracker = WeightsAndBiases | MLflow
TRACKERS: dict[str, type[Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}


def require_trackers(config: RunConfig) -> None:
    for name in config.log.to:
        if not is_installed(name):
            raise InputError(f"log.to: {name} is not installed. Run `pip install {name}`, or remove it.")


@contextmanager
def tracking(config: RunConfig, job: Job, resuming: bool) -> Iterator[list[Callback]]:
    """Yield a callback for each tracker on rank 0. All ranks enter it, and they leave it together."""
    callbacks: list[Callback] = []
    if not config.log.to:
        yield callbacks
        return

    def start() -> None:
        for name in dict.fromkeys(config.log.to):
            if tracker := _start(name, config, resuming):
                callbacks.append(stack.enter_context(_in_background(name, tracker)))

    try:
        with ExitStack() as stack:
            job.on_main(start)
            yield callbacks
    except Exception as error:
        if job.is_shared(error):
            job.gather(None)  # the first rank to leave with an error ends the job within seconds
        raise


def _start(name: str, config: RunConfig, resuming: bool) -> Tracker | None:
    """Start or continue a tracked run. A failure is an error in a new run, and a warning in a resumed one."""
    path, key = config.out / TRACKING, f"{name}/{config.log.project}"
    run_ids = _run_ids(path)
    try:
        tracker = TRACKERS[name](config, run_ids.get(key) if resuming else None)
    except Exception as error:  # the libraries and their stores share no narrower base
        cause = f"log.to: {name} cannot be started ({_cause(error)})."
        if not resuming:
            raise InputError(f"{cause} Check its login and address, or remove it from log.to.") from error
        log.warning("%s The run resumes without it, and still writes metrics.jsonl.", cause)
        return None
    with atomic(path) as draft:
        draft.write_text(json.dumps(run_ids | {key: tracker.run_id}))
    return tracker


@contextmanager
def _in_background(name: str, tracker: Tracker) -> Iterator[Callback]:
    """Yield a callback that queues events for a thread, which sends them to the tracker."""
    waiting: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
    outcome: BaseException | None = None

    def send() -> None:
        failing = False
        while event := waiting.get():
            try:
                tracker.log(event.step, _scalars_of(event))
                failing = False
            except Exception as error:
                if not failing:
                    text = "log.to: %s is missing the metrics from step %d on (%s). metrics.jsonl has them."
                    log.warning(text, name, event.step, _cause(error))
                failing = True
        with suppress(Exception):
            tracker.finish(outcome)

    thread = threading.Thread(target=send, name=f"svface-{name}", daemon=True)
    thread.start()
    try:
        yield waiting.put
    except BaseException as error:
        outcome = error
        raise
    finally:
        waiting.put(None)
        thread.join(SECONDS_TO_FINISH)
        if thread.is_alive():
            log.warning("log.to: %s is slow, and may miss the last metrics. metrics.jsonl has them.", name)


def _scalars_of(event: Event) -> dict[str, float]:
    """Return what a tracker is sent of an event."""
    if event.kind == "save":
        return {"checkpoint": event.step}
    return tagged({"val": event.metrics} if event.kind == "validation" else event.metrics)


def tagged(metrics: dict[str, Any]) -> dict[str, float]:
    """Return nested metrics under the names that TensorBoard and the trackers show, such as val/lfw."""
    return {name.replace(".", "/", 1): value for name, value in dotted(metrics).items() if value is not None}


def _run_ids(path: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _mlflow_name(name: str) -> str:
    """Replace the characters that MLflow refuses in a name, which would cost the whole batch."""
    return "".join(each if each.isalnum() or each in "_-. /" else "_" for each in name)


def _cause(error: Exception) -> str:
    return first_line(error).rstrip(". ")
