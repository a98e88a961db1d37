"""Opening a candidate on the target, and reading back where its nodes went."""

from __future__ import annotations

from functools import cached_property

from autotune.builder.cache import Candidate
from autotune.builder.child.placement_jobs import count_arithmetic, name_nodes
from autotune.builder.processes import Processes
from autotune.builder.ranges import FeedFile
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFile
from autotune.model.feeds import Feed
from autotune.targets.observation import observed, probing
from autotune.targets.placement import Partition, Placement, Work, place, read_reasons
from autotune.targets.plan import Plan
from autotune.targets.target import CPU


class Placer:
    """On the CPU there is nothing to find out.

    `own_rounding` says that a target computes in its own precision, and so is expected to be
    further from the reference. No load counts as hung within `min_timeout` seconds.
    """

    own_rounding = False
    min_timeout = 30.0

    def __init__(self, processes: Processes) -> None:
        self._processes = processes

    def of(self, candidate: Candidate) -> Placement:
        """Give a candidate's placement, probing for it if it is not known."""
        return Placement.trivial(self._processes.target)

    def probe(self, candidate: Candidate, worker: WorkerClient) -> Placement:
        """Find the placement with the least compiling. The session may be unable to run."""
        return self.of(candidate)

    def open(self, candidate: Candidate, worker: WorkerClient) -> tuple[float, Placement]:
        """Open a candidate so that its placement shows; return the seconds that took, too."""
        return worker.open(candidate.file, candidate.plan.data()), self.of(candidate)

    def timed(self, candidate: Candidate, worker: WorkerClient) -> Placement:
        """End any profile that `open` began, and add the times of its quickest run."""
        return self.of(candidate)

    def make_timeable(self, candidate: Candidate, worker: WorkerClient) -> None:
        """Replace the session that `open` made, if it is slowed by what it records."""


def placer_for(processes: Processes, original: ModelFile, feed: Feed) -> Placer:
    """Choose how placement is found on a target."""
    if processes.target.offloads:
        return ProviderPlacer(processes, original, feed)
    return Placer(processes)


class ProviderPlacer(Placer):
    """Asks the runtime, and remembers its answers. Arithmetic is counted on one feed."""

    own_rounding = True
    # A baseline that fell back to the CPU says nothing of how long the provider compiles.
    min_timeout = 600.0

    def __init__(self, processes: Processes, original: ModelFile, feed: Feed) -> None:
        super().__init__(processes)
        self._original = original
        self._feed = feed
        self._last: tuple[str, ModelFile, list[Work]] | None = None
        self._known: dict[str, tuple[Placement, list[Partition]]] = {}

    def of(self, candidate: Candidate) -> Placement:
        if candidate.plan.provider == CPU:
            return super().of(candidate)
        if candidate.fingerprint not in self._known:
            with self._processes.worker() as worker:
                self.probe(candidate, worker)
        return self._known[candidate.fingerprint][0]

    def partitions(self, candidate: Candidate) -> list[Partition]:
        """List the pieces that the target runs."""
        self.of(candidate)
        return self._known[candidate.fingerprint][1]

    def probe(self, candidate: Candidate, worker: WorkerClient) -> Placement:
        plan = probing(candidate.plan, self._processes.target.profile)
        return self._read(candidate, plan, worker)[1]

    def open(self, candidate: Candidate, worker: WorkerClient) -> tuple[float, Placement]:
        if candidate.plan.provider == CPU:
            return super().open(candidate, worker)
        return self._read(
            candidate, observed(candidate.plan, self._processes.target.profile), worker
        )

    def timed(self, candidate: Candidate, worker: WorkerClient) -> Placement:
        if candidate.plan.provider != CPU and (runs := worker.end_profile()):
            placement, partitions = self._known[candidate.fingerprint]
            run = min(runs, key=lambda run: run.seconds)
            self._known[candidate.fingerprint] = placement.timed(run), partitions
        return self.of(candidate)

    def make_timeable(self, candidate: Candidate, worker: WorkerClient) -> None:
        # The session logs every node. One that compiles runs few nodes, and loads slowly.
        if candidate.plan.provider != CPU and not self._processes.target.profile.compiles:
            worker.open(candidate.file, candidate.plan.data())

    @property
    def renames(self) -> bool:
        """Whether the original's nodes are known by names that its own file does not have."""
        return self._first[0].sha256 != self._original.sha256

    @cached_property
    def _first(self) -> tuple[ModelFile, list[Work]]:
        return self._count(self._original, "named_original")

    def _counted(self, file: ModelFile) -> tuple[ModelFile, list[Work]]:
        if file.sha256 == self._original.sha256:
            return self._first
        if self._last is None or self._last[0] != file.sha256 or not self._last[1].path.exists():
            self._last = file.sha256, *self._count(file, "named_candidate")
        return self._last[1:]

    def _count(self, file: ModelFile, stem: str) -> tuple[ModelFile, list[Work]]:
        named = self._processes.run(name_nodes, file, self._processes.scratch / f"{stem}.onnx")
        return named, self._processes.run(count_arithmetic, named, self._feed_file)

    @cached_property
    def _feed_file(self) -> FeedFile:
        return FeedFile.write(self._feed, self._processes.scratch / "weighed.npz")

    def _read(
        self, candidate: Candidate, plan: Plan, worker: WorkerClient
    ) -> tuple[float, Placement]:
        target, seen = self._processes.target, len(worker.log())
        file, graph = self._counted(candidate.built.file)
        seconds = worker.open(file, plan.data())
        where = target.profile.reasons
        files = worker.written("*.json").values() if where.entries else ()
        reasons = read_reasons(where, worker.log()[seen:], files)
        whole = sum(node.amount for node in self._first[1])
        found = place(target, graph, worker.assignment(), reasons, whole)
        self._known[candidate.fingerprint] = found
        return seconds, found[0]
