"""Time one contestant on one case in a process of its own.

A fresh process has nothing compiled, has no other library's threads spinning, shows its own peak
memory, and can be stopped. Where cases are many, a contestant keeps its process between them.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import jax
import joblib
import numpy as np

from benchmarks.audits import peak_megabytes
from benchmarks.contestants import Contestant
from benchmarks.jobs import EACH, STEPS, Job, Trial

# A first run slower than these limits is the only one.
RUN_ONCE_ABOVE = 10.0
RUN_ONCE_ABOVE_IF_WARMING_UP = 30.0

# Imported once, before any clock starts. None of them starts a device; missing ones are skipped.
PRELOADED = [
    "benchmarks.measure",
    "benchmarks.peers",
    "benchmarks.pure",
    "jaxclf.estimators.basis",
    "jaxclf.estimators.knn_cv",
    "jaxclf.estimators.saving",
    "jaxclf.estimators.svc_cv",
]


@dataclass
class Measurement:
    contestant: str
    device: str
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """For each step, the time of each run."""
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


class Worker:
    """A process that runs one job after another."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end,))
        self.process.start()
        other_end.close()

    def run(self, contestant: Contestant, job: Job, data_file: Path, limit: float) -> Measurement:
        result = Measurement(contestant.name, contestant.device)
        self.connection.send((contestant, job, data_file))
        try:
            while self.connection.poll(limit if result.unfinished else None):
                result, done = self.connection.recv()
                if done:
                    return result
            result.seconds[result.unfinished] = [limit]
        except (EOFError, ConnectionResetError):
            result.error = "the process died"
        return result

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        self.process.join()


class Workers(contextlib.AbstractContextManager):
    """Gives each measurement its process, and stops those that are left at the end."""

    def __init__(self) -> None:
        self.kept: dict[tuple[str, str], Worker] = {}

    def measure(
        self, contestant: Contestant, job: Job, data_file: Path, limit: float
    ) -> Measurement:
        """Run ``job``, and stop it if any step of its first run takes ``limit`` seconds."""
        if not job.shares_process:
            self.stop()
        who = contestant.name, contestant.device
        if who not in self.kept:
            self.kept[who] = Worker()
        result = self.kept[who].run(contestant, job, data_file, limit)
        if result.unfinished or result.error or not job.shares_process:
            self.kept.pop(who).stop()
        return result

    def stop(self) -> None:
        while self.kept:
            self.kept.popitem()[1].stop()

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _serve(connection: Connection) -> None:
    os.setpgrp()  # so that a grid search's workers are stopped with it
    jax.config.update("jax_enable_compilation_cache", False)  # a first call must compile
    warnings.simplefilter("ignore")
    while True:
        contestant, job, data_file = connection.recv()
        result = Measurement(contestant.name, contestant.device)
        try:
            for _ in _stages(contestant, job, data_file, result):
                connection.send((result, False))
        except Exception as error:  # one contestant's failure must not end a long run
            result.error = f"{type(error).__name__}: {error}"
        connection.send((result, True))


def _stages(
    contestant: Contestant, job: Job, data_file: Path, result: Measurement
) -> Iterator[None]:
    """Fill in ``result``, pausing wherever the step under the time limit changes."""
    data, timed_steps = joblib.load(data_file), job.timed_steps
    start = functools.partial(Trial, contestant, job, data, data_file.with_name("model"))

    def run(trial: Trial, step: str) -> Any:
        started = time.perf_counter()
        outcome = trial.take(step)
        result.seconds.setdefault(step, []).append(time.perf_counter() - started)
        return outcome

    trial = start()
    # Timed or not, the first run fits, and predicts for the accuracy.
    first_steps = {*timed_steps, *(step for step in EACH if hasattr(trial.model, step))}
    baseline = peak_megabytes()
    for step in sorted(first_steps, key=STEPS.index):
        result.unfinished = step
        yield
        outcome = run(trial, step)
        if step == "predict":
            result.quality["accuracy"] = float(np.mean(np.asarray(outcome) == data.y_test))
    result.unfinished = None
    if not job.shares_process:  # or an earlier case's peak would hide this one's
        result.peak_mb = peak_megabytes() - baseline
    yield

    slow = RUN_ONCE_ABOVE_IF_WARMING_UP if contestant.warms_up else RUN_ONCE_ABOVE
    if result.runs("+".join(timed_steps))[0] < slow:
        deadline = time.perf_counter() + job.warm_seconds
        while time.perf_counter() < deadline:
            if "fit" in timed_steps:
                trial = start()
            for step in timed_steps:
                run(trial, step)

    for audit in job.audits:
        # A peer that does not expose what an audit reads keeps its times.
        with contextlib.suppress(AttributeError):
            result.quality[audit.__name__] = audit(trial.model, data)
