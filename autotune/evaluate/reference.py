"""The reference: the original model without graph optimization, and its outputs."""

from __future__ import annotations

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from autotune.builder.cache import SHARED, Candidate
from autotune.builder.child.model_jobs import save_with_fixed_noise
from autotune.builder.processes import Processes
from autotune.errors import InputError, Unavailable
from autotune.measure.child import ChildError, RequestFailed
from autotune.measure.client import WorkerClient
from autotune.model.facts import DRAWS, ModelFacts, ModelFile
from autotune.model.feeds import Arrays, Feed, Feeds
from autotune.objective.errors import ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.targets.readback import plain_error

_SCALE_FEEDS = 8
_TOO_NEW = re.compile(r"Opset (\d+) is under .* domain (\S+) is till opset (\d+)", re.DOTALL)


class Reference:
    """Holds the `outputs` of the search feeds.

    A random model is run with its noise held fixed, and `held` counts the
    nodes that this replaced. `random` names the outputs that differ between runs all the same.
    `seconds` has the time of one run of each feed that it has seen. It is `optimized` only where a
    model amplifies rounding so much that the default session has to take its place.
    """

    def __init__(
        self, processes: Processes, worker: WorkerClient, model: ModelFacts, feeds: Feeds
    ) -> None:
        self._processes = processes
        self._model = model
        self.feeds = feeds
        self.source = self.file = model.file
        self.held = 0
        self.optimized = False
        self.seconds: dict[Feed, float] = {}
        # Two runs can agree by chance, so any noise that can be held is.
        if model.operators.keys() & set(DRAWS):
            self._hold(worker)
        if not self.held:
            self._observe(worker)

    def open(self, worker: WorkerClient, *, optimized: bool = False) -> None:
        """Load it in a worker."""
        target = self._processes.target
        plan = target.on_cpu().plan() if optimized or self.optimized else target.reference_plan()
        try:
            worker.open(self.file, plan.data())
        except ChildError as error:
            raise InputError(self._why_it_does_not_load(str(error))) from None

    @contextmanager
    def opened(self, *, optimized: bool = False) -> Iterator[WorkerClient]:
        """Load it in a worker of its own."""
        with self._processes.host_worker() as worker:
            self.open(worker, optimized=optimized)
            yield worker

    def optimize(self, worker: WorkerClient) -> None:
        """Take the outputs of a default session on the CPU as the right ones from now on."""
        self.optimized = True
        self._observe(worker)

    def scale(self, rules: Rules) -> ErrorTracker:
        """Give a tally that knows how large the outputs usually are, and has no error yet."""
        tracker = ErrorTracker(rules)
        for feed, outputs in zip(self.feeds.search[:_SCALE_FEEDS], self.outputs, strict=False):
            tracker.add(feed, outputs, outputs)
        return tracker

    def estimate(self, feed: Feed) -> float:
        """Give the seconds of a run, going by the nearest size if the feed was not seen."""
        if feed in self.seconds:
            return self.seconds[feed]
        near = min(self.seconds, key=lambda other: abs(other.size - feed.size))
        return self.seconds[near] * max(feed.size, 1) / max(near.size, 1)

    def run(
        self, worker: WorkerClient, feed: Feed, max_seconds: float = 0, loaded: Feed | None = None
    ) -> Arrays:
        """Run one of the user's feeds, which it has to accept. `loaded` is its copy in memory."""
        try:
            outputs, seconds = worker.timed_run(loaded or feed, max_seconds)
        except ChildError as error:
            advice = " Give real feeds with --inputs, or sizes with --shape." * self.feeds.made_up
            raise InputError(
                f"The model cannot run {feed.name} ({feed.shape}).{advice} "
                f"The runtime says: {plain_error(str(error))}."
            ) from None
        self.seconds[feed] = min(seconds, self.seconds.get(feed, seconds))
        return outputs

    @contextmanager
    def comparable_in(self, worker: WorkerClient, candidate: Candidate) -> Iterator[WorkerClient]:
        """Give a worker whose outputs should equal the reference's. Noise needs another."""
        if not self.held:
            yield worker
            return
        worker.run(self.feeds.search[0])
        with self._processes.worker() as fixed:
            fixed.open(self.comparable(candidate), candidate.plan.data())
            yield fixed

    def comparable(self, candidate: Candidate) -> ModelFile:
        """Give the form of a candidate whose outputs should equal the reference's."""
        if not self.held:
            return candidate.file
        if candidate.built.file.sha256 == self._model.file.sha256:
            return self.file
        file, count = self._with_fixed_noise(candidate.built.file, "fixed_noise_candidate")
        if count != self.held:
            # All nodes read one table, so two that were merged would pass unseen.
            raise RequestFailed(f"it has {count} random nodes, and the original {self.held}", "")
        return file

    def _hold(self, worker: WorkerClient) -> None:
        try:
            self.file, count = self._with_fixed_noise(self._model.file, "fixed_noise_original")
            if count:
                self._observe(worker)
            self.held = count
        except Unavailable:
            raise
        except (ChildError, InputError):
            if not worker.alive:
                raise
        if not self.held:
            self.file = self._model.file

    def _with_fixed_noise(self, file: ModelFile, name: str) -> tuple[ModelFile, int]:
        if file.path.parent == self._processes.scratch / SHARED:
            return self._processes.run(save_with_fixed_noise, file, file.path.with_name(name))
        folder = self._processes.scratch / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        return self._processes.run(save_with_fixed_noise, file, folder / "model.onnx")

    def _observe(self, worker: WorkerClient) -> None:
        self.open(worker)
        feeds, start = self.feeds.search, time.perf_counter()
        self.outputs = [self.run(worker, feed) for feed in feeds]
        self.seconds_a_feed = (time.perf_counter() - start) / len(feeds)
        # Noise may be scaled to nothing on one feed, or lie in a branch that it does not take.
        unheld = self._model.operators.keys() & set(DRAWS) and self.file == self._model.file
        random = dict.fromkeys(self._model.sampled_outputs)
        for feed, first in zip(feeds if unheld else feeds[:1], self.outputs, strict=False):
            second = self.run(worker, feed)
            random |= {name: None for name, a in first.items() if _differs(a, second.get(name))}
        self.random = list(random)

    def _why_it_does_not_load(self, error: str) -> str:
        path, custom = self._model.file.path, self._model.custom_operators
        if found := _TOO_NEW.search(error):
            return (
                f"{path} asks for opset {found[1]} of {found[2]}, and this onnxruntime stops at "
                f"{found[3]}. Export it with an older opset, or upgrade onnxruntime."
            )
        advice = ""
        if custom and "not a registered" in error:
            advice = f" Give the library of {', '.join(custom[:3])} with --custom-ops."
        elif "same node name" in error:
            advice = " Give each node a name of its own, or none."
        return f"onnxruntime cannot load {path}: {plain_error(error)}.{advice}"


def _differs(first: np.ndarray, second: np.ndarray | None) -> bool:
    """Tell noise from the rounding that differs between two runs on several threads."""
    if second is None:
        return True
    tracker = ErrorTracker()
    tracker.add(Feed("", {}), {"": first}, {"": second})
    return bool(Limits(error=1e-5, mismatches=0).violation(tracker.errors()))
