"""The child processes and the scratch folder of one command."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ParamSpec, TypeVar

from autotune.builder.client import Builder
from autotune.disk import remove_folder, scratch_folder
from autotune.measure import machine
from autotune.measure.child import HUGE_PAGES
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock
from autotune.measure.replies import Runtime
from autotune.measure.timing_lock import TimingLock
from autotune.targets.availability import checked
from autotune.targets.caches import ProviderCaches
from autotune.targets.target import Target

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Processes:
    """Runs jobs in the builder process, and starts workers. `runtime` is the target's."""

    scratch: Path
    target: Target
    runtime: Runtime
    clock: Clock
    timing_lock: TimingLock
    builder: Builder
    workers: list[WorkerClient] = field(default_factory=list)

    def run(self, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a job in the builder process."""
        return self.builder.run(self.clock.timeout, job, *args, **kwargs)

    def worker(self, timeout: float | None = None, allocator: str = "") -> WorkerClient:
        """Start a fresh process: a runtime setting can outlive the session that made it."""
        return self._started(timeout or self.clock.timeout, self.target.runner, allocator)

    def host_worker(self) -> WorkerClient:
        """Start a worker in this Python, for the reference and for probes of the graph."""
        return self._started(self.clock.timeout, None, HUGE_PAGES)

    @property
    def toolchain(self) -> dict[str, str]:
        """The version of everything that shapes a built model or its speed."""
        runtime = self.runtime
        library = {"ep-library": runtime.library_sha256[:12]} if runtime.library_sha256 else {}
        return {"onnxruntime": runtime.version} | runtime.plugins | library | machine.tools()

    @property
    def hardware(self) -> str:
        """The processor, the target's own devices, and in brackets their models and drivers."""
        provider = self.target.profile.provider
        own = [str(d) for d in self.runtime.devices if d.provider == provider and d.kind != "CPU"]
        return " and ".join([self.runtime.processor, *own]) + self.runtime.accelerator_text

    def _started(self, timeout: float, runner: str | None, allocator: str) -> WorkerClient:
        libraries, memory = self.target.libraries, self.target.memory_limit
        caches = (
            ProviderCaches(self.target, f"{self.toolchain} {self.hardware}")
            if self.target.uses_caches
            else None
        )
        worker = WorkerClient(
            self.scratch, self.clock, timeout, runner, libraries, memory, allocator, caches
        )
        self.workers[:] = [*(other for other in self.workers if other.alive), worker]
        return worker


def start_builder(folder: Path, target: Target, clock: Clock) -> closing[Builder]:
    """Start a builder process that knows the target's custom operators."""
    return closing(Builder(folder, clock, [each.path for each in target.libraries]))


@contextmanager
def open_processes(
    target: Target, clock: Clock | None = None, scratch: Path | None = None
) -> Iterator[Processes]:
    """Check the runner and the provider. Afterwards no process and no scratch file is left.

    A command with no study folder to work in gives no `scratch`.
    """
    clock = clock or Clock()
    with ExitStack() as stack:
        scratch = scratch or stack.enter_context(scratch_folder()) / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        stack.callback(remove_folder, scratch)
        builder = stack.enter_context(start_builder(scratch, target, clock))
        memory = target.memory_limit
        with WorkerClient(scratch, clock, clock.timeout, target.runner, memory=memory) as worker:
            target, runtime = checked(target, worker)
        found = Processes(scratch, target, runtime, clock, TimingLock(clock), builder)
        try:
            yield found
        finally:
            for worker in found.workers:
                worker.close()
