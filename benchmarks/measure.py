"""Time one contestant on one case in a process of its own.

A fresh process has nothing compiled, has no other library's threads spinning, shows its own peak
memory, and can be stopped.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np

from benchmarks.audits import peak_megabytes
from benchmarks.contestants import Contestant
from benchmarks.data import Dataset

# Warm runs go on for this long. A first run slower than these limits is the only one.
WARM_SECONDS = 2.0
RUN_ONCE_ABOVE = 10.0
RUN_ONCE_ABOVE_IF_WARMING_UP = 30.0

# Imported once, before any clock starts. None of them starts a device; missing ones are skipped.
PRELOADED = [
    "benchmarks.measure",
    "benchmarks.peers",
    "benchmarks.pure",
    "jaxclf.estimators.basis",
    "jaxclf.estimators.knn_cv",
    "jaxclf.estimators.svc_cv",
]


@dataclass(frozen=True)
class Job:
    """What every contestant of a case does."""

    parameters: dict[str, Any]
    phases: tuple[str, ...]
    """The times to compare: any of "fit", "predict" and "fit+predict"."""
    audits: tuple[Callable[[Any, Dataset], float], ...] = ()
    once: bool = False
    """The case is about memory or accuracy, and needs no warm run."""


@dataclass
class Measurement:
    contestant: str
    device: str
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """For "fit" and "predict", the time of each run."""
    unfinished: str | None = None
    """The step that was stopped at the time limit, which then stands as its time."""
    peak_mb: float | None = None
    quality: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    def runs(self, phase: str) -> list[float]:
        """The time of ``phase`` in each run; lower bounds if it `was_stopped`."""
        steps = [self.seconds[step] for step in phase.split("+") if step in self.seconds]
        return [] if self.error else [sum(run) for run in zip(*steps, strict=False)]

    def was_stopped(self, phase: str) -> bool:
        return self.unfinished in phase.split("+")


def preload(contestants: list[Contestant]) -> None:
    peers = sorted({contestant.needs for contestant in contestants if contestant.device == "cpu"})
    multiprocessing.set_forkserver_preload([*PRELOADED, *peers])


def measure(contestant: Contestant, job: Job, data_file: Path, limit: float) -> Measurement:
    """Run ``job``, and stop it if its first fit or its first prediction takes ``limit`` seconds."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(contestant, job, data_file, sender))
    worker.start()
    sender.close()
    result = Measurement(contestant.name, contestant.device)
    try:
        while receiver.poll(limit if result.unfinished else None):
            result, done = receiver.recv()
            if done:
                return result
        result.seconds[result.unfinished] = [limit]
    except EOFError:
        result.error = "the process died"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.join()
    return result


def _work(contestant: Contestant, job: Job, data_file: Path, sender: Connection) -> None:
    os.setpgrp()  # so that a grid search's workers are stopped with it
    jax.config.update("jax_enable_compilation_cache", False)  # a first call must compile
    warnings.simplefilter("ignore")
    result = Measurement(contestant.name, contestant.device)
    try:
        for _ in _stages(contestant, job, joblib.load(data_file), result):
            sender.send((result, False))
    except Exception as error:  # one contestant's failure must not end a long run
        result.error = f"{type(error).__name__}: {error}"
    sender.send((result, True))


def _stages(contestant: Contestant, job: Job, data: Dataset, result: Measurement) -> Iterator[None]:
    """Fill in ``result``, pausing wherever the step under the time limit changes."""
    arguments = {"fit": (data.X, data.y), "predict": (data.X_test,)}
    timed_steps = [step for step in arguments if step in "+".join(job.phases)]

    def run(model: Any, step: str) -> Any:
        started = time.perf_counter()
        outcome = getattr(model, step)(*arguments[step])
        result.seconds.setdefault(step, []).append(time.perf_counter() - started)
        return outcome

    model = contestant.make(job.parameters)
    baseline = peak_megabytes()
    for step in filter(lambda step: hasattr(model, step), arguments):
        result.unfinished = step
        yield
        outcome = run(model, step)
    result.unfinished = None
    result.peak_mb = peak_megabytes() - baseline
    if "predict" in result.seconds:
        result.quality["accuracy"] = float(np.mean(outcome == data.y_test))
    yield

    slow = RUN_ONCE_ABOVE_IF_WARMING_UP if contestant.warms_up else RUN_ONCE_ABOVE
    if not job.once and result.runs("+".join(timed_steps))[0] < slow:
        deadline = time.perf_counter() + WARM_SECONDS
        while time.perf_counter() < deadline:
            if "fit" in timed_steps:
                model = contestant.make(job.parameters)
            for step in timed_steps:
                run(model, step)

    for audit in job.audits:
        # A peer that does not expose what an audit reads keeps its times.
        with contextlib.suppress(AttributeError):
            result.quality[audit.__name__] = audit(model, data)
