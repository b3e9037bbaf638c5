"""Real training runs on forked ranks, and a plain torch loop to compare them with."""

import itertools
import json
import logging
import pickle
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import partial_fc
from partial_fc import reference
from support.ranks import on_ranks
from svface.pipelines.checkpoints import history
from svface.pipelines.data.dataset import open_dataset
from svface.pipelines.data.loading.loader import batches
from svface.pipelines.models.factories import build_backbone
from svface.pipelines.recognize.config import FaceConfig
from svface.pipelines.recognize.run import open_task
from svface.pipelines.runtime.config import load_config
from svface.pipelines.runtime.errors import SvfaceError
from svface.pipelines.runtime.job import Job
from svface.pipelines.train import run_folder
from svface.pipelines.train.loop import train
from svface.pipelines.train.trainer import Trainer

CPU = torch.device("cpu")
BASE = Path(__file__).with_name("training.yaml")
# Everything that draws random numbers or keeps statistics.
NOISY = "model.name=small", "model.dropout=0.3", "head.sample_rate=0.5", "data.augment.erase=0.3"
TIMINGS = "samples_per_second", "data_wait", "seconds"


def configured(data, out, *overrides):
    return load_config(FaceConfig, BASE, [f"data.train={data}", f"out={out}", *overrides])


@dataclass
class Run:
    """Training without the export. A subclass can meddle with the task."""

    config: FaceConfig
    stop_at: int | None = None
    """The last rank alone is told to stop in this step of the attempt."""

    def __call__(self, job):
        asked, is_last = itertools.count(1), job.rank == job.world_size - 1
        self.job = Job(job.rank, job.world_size, CPU, lambda: is_last and next(asked) == self.stop_at)
        task = open_task(self.config, self.job)
        self.meddle(task)
        with run_folder.claim(self.config.out, self.job):
            return train(task, self.config, self.job)

    def meddle(self, task):
        pass


@dataclass
class Load:
    """What the ranks hold after loading the newest checkpoint, under its names, with no row lagging."""

    config: FaceConfig

    def __call__(self, job):
        task = open_task(self.config, job)
        newest, _ = history.newest_valid(self.config.out, task.state().rows, job)
        engine = Trainer(task, self.config, job, newest).engine
        task.optimizers[0].catch_up()
        shards = job.gather(task.state().sharded)
        files = {
            "backbone": task.network.state_dict(),
            "optimizer": engine.optimizer_state(),
            "shared": task.state().shared,
            "rows": {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]},
        }
        return {f"{name}/{key}": value for name, file in files.items() for key, value in file.items()}


@dataclass
class Outcome:
    results: list = field(default_factory=list)
    """Each rank's return value or explained error."""
    log: str = ""
    """What rank 0 said."""

    @property
    def value(self):
        for result in self.results:
            if isinstance(result, SvfaceError):
                raise result
        return self.results[0]

    def error(self, kind):
        """The message with which all ranks failed."""
        assert [type(result) for result in self.results] == [kind] * len(self.results), self.results
        assert len(set(map(str, self.results))) == 1
        return str(self.results[0])


def run_all(world_size, *works):
    """Call each `work(job)` in turn on one set of ranks, and return an Outcome for each."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(world_size, _run_each, works, Path(folder) / "outcomes")
        return pickle.loads((Path(folder) / "outcomes").read_bytes())


def _run_each(works, report):
    job, outcomes = Job(dist.get_rank(), dist.get_world_size(), CPU), []
    logger = logging.getLogger("svface")
    logger.setLevel(logging.INFO)
    for work in works:
        logger.handlers = [heard := BufferingHandler(1 << 20)]
        try:
            result = work(job)
        except SvfaceError as error:
            result = error
        outcomes.append(Outcome(job.gather(result), "\n".join(each.getMessage() for each in heard.buffer)))
    if job.is_main:
        report.write_bytes(pickle.dumps(outcomes))


def metrics(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


def losses(run):
    return [line["loss"] for line in metrics(run)]


def checkpoints(run):
    """Everything in the folder of checkpoints, with steps as numbers."""
    names = sorted(path.name for path in (run / "checkpoints").iterdir())
    return [int(name[5:]) if name[5:].isdigit() else name for name in names]


def folder_at(run, step):
    return run / "checkpoints" / f"step-{step:09}"


def tensors(run, step=None):
    """A checkpoint's tensors, read as docs/training.md describes, with the head's rows joined."""
    folder = folder_at(run, step) if step else max(run.glob("checkpoints/step-" + "?" * 9))
    found = {
        f"{name}/{key}": value
        for name in ("backbone", "optimizer", "shared")
        for key, value in load_file(folder / f"{name}.safetensors").items()
    }
    parts = [load_file(path) for path in sorted(folder.glob("rows-*.safetensors"))]
    return found | {f"rows/{key}": torch.cat([part[key] for part in parts]) for key in parts[0]}


def assert_identical(run, other):
    torch.testing.assert_close(tensors(run), tensors(other), rtol=0, atol=0)
    assert metrics(run) == metrics(other)


def plain_torch(config, without=()):
    """The run of training.yaml by the textbook: its losses, and its tensors under a checkpoint's names.

    Only the first weights and the batches come from svface. The steps in `without` apply no gradient.
    """
    settings, dataset = config.train, open_dataset(config.data.train)
    torch.manual_seed(config.seed)
    network = build_backbone(config.model)
    centers = partial_fc.PartialFC(dataset.num_classes, config.model.dim, seed=config.seed).weight
    parameters, spec = [*network.parameters(), centers], partial_fc.Loss(partial_fc.AM(0.35), 1.2, 16)
    if settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(parameters, settings.lr, weight_decay=0.01)
    else:
        optimizer = torch.optim.SGD(parameters, settings.lr, settings.momentum, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)
    look = {"side": 16, "mean": 127.5, "std": 127.5}
    stream, curve = batches(dataset, config.data, Job(device=CPU), **look, seed=7, batch=12, start=0), []
    with closing(stream):
        for step, batch in enumerate(itertools.islice(stream, settings.steps), 1):
            loss = reference.loss(network(batch.images), centers, batch.labels, spec)
            curve.append(loss.item())
            if step not in without:
                loss.backward()
                torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip or torch.inf)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    state = {"rows/weight": centers.detach()}
    state |= {f"rows/{moment}": value for moment, value in optimizer.state[centers].items() if value.dim()}
    for name, parameter in network.named_parameters():
        state[f"backbone/{name}"] = parameter.detach()
        moments = optimizer.state[parameter].items()
        state |= {f"optimizer/{moment}/{name}": value for moment, value in moments if value.dim()}
    return curve, state


def assert_equals_plain_torch(config, without=()):
    """Float32 sums in another order differ by about 1e-7, and ten steps of training amplify that."""
    curve, state = plain_torch(config, without)
    for step, (found, expected) in enumerate(zip(losses(config.out), curve, strict=True), 1):
        assert step in without or abs(found - expected) < 1e-4 * expected, (step, found, expected)
    saved = tensors(config.out)
    for name, expected in state.items():
        assert (saved[name] - expected).norm() < 1e-3 * expected.norm(), name
