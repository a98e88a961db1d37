"""The processes and scratch space of one command."""

from __future__ import annotations

import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, Self, TypeVar

from autotune.builder.child.build_jobs import Built, build_recipe, collect_ranges
from autotune.builder.client import Builder
from autotune.builder.ranges import RangeStore
from autotune.disk import scratch_folder
from autotune.measure import machine
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock
from autotune.measure.replies import Runtime
from autotune.measure.timing_lock import TimingLock
from autotune.model.facts import ModelFacts, ModelFile
from autotune.space.recipe import Recipe, digest
from autotune.targets.plan import Plan
from autotune.targets.target import Target

P = ParamSpec("P")
R = TypeVar("R")

CHAMPION = "champion.onnx"
# Until the baseline has been measured, nothing tells a slow model from a hung one.
_FIRST_LIMIT = 900.0
_KEPT_MODELS = 6
# Beyond this only two are kept, which is what one comparison needs.
_KEPT_BYTES = 2 << 30


@dataclass(frozen=True)
class Candidate:
    """A recipe made runnable: a model on disk and the plan of its session.

    A finalist may also be `compiled`, into an EPContext model that loads in its place.
    """

    recipe: Recipe
    built: Built
    plan: Plan
    compiled: ModelFile | None = None

    @property
    def file(self) -> ModelFile:
        """The model to load."""
        return self.compiled or self.built.file

    @property
    def fingerprint(self) -> str:
        """Equal for candidates that are the same bytes in the same session."""
        return digest([self.built.file.sha256, self.plan.data()])


class Processes:
    """Starts workers and builds candidates. Closing it leaves no process and no file.

    Entering it checks the runner and the provider, and finds the target's `runtime`.
    """

    runtime: Runtime

    def __init__(self, scratch: Path, target: Target) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        self.scratch = scratch
        self.target = target
        self.clock = Clock()
        self.limit = _FIRST_LIMIT
        self.builder = self.new_builder(scratch)
        self.timing_lock = TimingLock(self.clock)
        self.ranges = RangeStore(scratch / "ranges", scratch)
        self.contexts = scratch / "compiled"
        self._workers: list[WorkerClient] = []
        self._built: OrderedDict[str, Built] = OrderedDict()

    def __enter__(self) -> Self:
        profile = self.target.profile
        try:
            with self.worker() as worker:
                plugins = [profile.plugin] if profile.plugin else []
                self.runtime = worker.describe(plugins, profile.emulator_environment)
            self.target = self.target.found(self.runtime)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.builder.close()
        for worker in self._workers:
            worker.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def new_builder(self, folder: Path) -> Builder:
        """Start a building child, which the caller closes."""
        return Builder(folder, self.clock, [each.path for each in self.target.libraries])

    def worker(self, limit: float | None = None) -> WorkerClient:
        """Start a fresh process: a runtime setting can outlive the session that made it."""
        return self._started(limit or self.limit, self.target.runner)

    def host_worker(self) -> WorkerClient:
        """Start a worker in this Python, for the reference and for probes of the graph."""
        return self._started(self.limit, None)

    @property
    def toolchain(self) -> dict[str, str]:
        """The version of everything that shapes a built model or its speed."""
        return {"onnxruntime": self.runtime.version} | self.runtime.plugins | machine.tools()

    @property
    def hardware(self) -> str:
        """The processor, and the target's own devices."""
        provider = self.target.profile.provider
        own = [str(d) for d in self.runtime.devices if d.provider == provider and d.kind != "CPU"]
        return " and ".join([self.runtime.processor, *own])

    def run(self, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a job in the builder process."""
        return self.builder.run(self.limit, job, *args, **kwargs)

    def original(self, model: ModelFacts, plan: Plan) -> Candidate:
        """Return the user's own file under a plan."""
        return Candidate(Recipe(), Built(model.file), plan)

    def calibrate(self, model: ModelFacts, recipe: Recipe) -> Path | None:
        """Return the file of a recipe's ranges, which are collected the first time only."""
        if recipe.calibration is None:
            return None
        path = self.ranges.path(recipe.calibration_key)
        if not path.exists():
            feeds = self.ranges.samples(recipe.calibration[1])
            limit, threads = self.limit * len(feeds), self.target.threads
            self.builder.run(limit, collect_ranges, model.file, recipe, feeds, threads, path)
        return path

    def build(self, model: ModelFacts, recipe: Recipe) -> Candidate:
        """Build a recipe. Only the last few models stay on disk; others are rebuilt."""
        plan = self.target.plan(recipe.session)
        if not recipe.changes_graph:
            return Candidate(recipe, Built(model.file), plan)
        key = recipe.graph_key
        if key not in self._built:
            self._make_room(model.file.size)
            folder = self.scratch / key
            folder.mkdir(exist_ok=True)
            try:
                ranges = self.calibrate(model, recipe)
                self._built[key] = self.run(build_recipe, model, recipe, folder / CHAMPION, ranges)
            finally:
                if key not in self._built:
                    shutil.rmtree(folder, ignore_errors=True)
        self._built.move_to_end(key)
        return Candidate(recipe, self._built[key], plan)

    def _make_room(self, size: int) -> None:
        while len(self._built) >= _KEPT_MODELS or (
            len(self._built) > 1
            and size + sum(built.file.size for built in self._built.values()) > _KEPT_BYTES
        ):
            shutil.rmtree(self.scratch / self._built.popitem(last=False)[0], ignore_errors=True)

    def _started(self, limit: float, runner: str | None) -> WorkerClient:
        libraries, memory = self.target.libraries, self.target.memory_limit
        worker = WorkerClient(self.scratch, self.clock, limit, runner, libraries, memory)
        self._workers = [*(other for other in self._workers if other.alive), worker]
        return worker


@contextmanager
def temporary_processes(target: Target) -> Iterator[Processes]:
    """Open a lab for a command that has no study folder to work in."""
    with scratch_folder() as folder, Processes(folder / "scratch", target) as processes:
        yield processes
