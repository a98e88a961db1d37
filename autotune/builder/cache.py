"""From recipes to models on disk. Only the last few stay there; others are rebuilt."""

from __future__ import annotations

import shutil
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.builder.child.build_jobs import Built, build_recipe, collect_ranges, share_weights
from autotune.builder.processes import Processes
from autotune.builder.ranges import RangeStore
from autotune.measure.child import ChildError
from autotune.measure.load import Load
from autotune.model.facts import ModelFacts, ModelFile
from autotune.model.feeds import Feeds
from autotune.space.recipe import Recipe, digest
from autotune.targets.plan import Plan

CHAMPION = "champion.onnx"
_KEPT_MODELS = 6
# Beyond this only two are kept, which is what one comparison needs.
_KEPT_BYTES = 4 << 30
SHARED = "shared"
_WORTH_SHARING = 30 << 20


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
        return digest([self.built.file.sha256, replace(self.plan, provider_library="").data()])


class BuildCache:
    """Builds the candidates of one model.

    Activation ranges are kept in a study's `folder`, so that a resume builds the same bytes.
    """

    def __init__(
        self, processes: Processes, model: ModelFacts, feeds: Feeds, folder: Path | None = None
    ) -> None:
        self.processes = processes
        self.model = model
        self.feeds = feeds
        key = digest([model.file.sha256, feeds.sha256])[:12]
        own = (folder or processes.scratch) / "ranges" / key
        self.ranges = RangeStore(own, processes.scratch, feeds.calibration)
        self._built: OrderedDict[tuple[str, bool], Built] = OrderedDict()
        self._lasting: set[str] = set()
        self._load = Load(min(processes.runtime.allowed_cpus, processes.runtime.cores))
        self._ahead: dict[tuple[str, bool], Future[Built]] = {}

    def original(self, plan: Plan | None = None) -> Candidate:
        """Return the user's own file under a plan, by default the baseline's."""
        return Candidate(Recipe(), Built(self.model.file), plan or self.processes.target.plan())

    def build(self, recipe: Recipe, *, shared: bool = False) -> Candidate:
        """Build a recipe as the file that would be published, or quicker with `shared` weights."""
        self._collect_ahead()
        plan, key = self.processes.target.plan(recipe.session), (recipe.graph_key, shared)
        if failed := self._ahead.pop(key, None):
            failed.result()
        if recipe.changes_graph and key not in self._built:
            self._make_room()
            try:
                self._built[key] = self.processes.run(build_recipe, *self._job(recipe, shared))
            finally:
                if key not in self._built:
                    self._remove(*key)
        built = Built(self.model.file)
        if recipe.changes_graph:
            self._built.move_to_end(key)
            built = self._built[key]
        if shared and built.file == self.model.file:
            built = replace(built, file=self._shared_original)
        return Candidate(recipe, built, plan)

    def can_build_ahead(self) -> bool:
        """Tell whether a core has been idle, and one more model would evict none that is in use."""
        self._load.sample()
        return self._load.has_idle_core and _KEPT_MODELS * self.model.file.size <= _KEPT_BYTES

    def build_ahead(self, recipe: Recipe) -> None:
        """Begin to build a recipe with shared weights. The next `build` waits for that.

        One whose ranges are still to be collected is left for its own trial.
        """
        self._collect_ahead()
        key, processes = (recipe.graph_key, True), self.processes
        ranged = not recipe.calibration or self.ranges.path(recipe.calibration_key).exists()
        if recipe.changes_graph and ranged and key not in self._built:
            self._make_room()
            job, timeout = self._job(recipe, True), processes.clock.timeout
            self._ahead = {key: processes.builder.submit(timeout, build_recipe, *job)}

    def normalized(self) -> ModelFile:
        """Write the normalized graph with shared weights. A later build may delete it."""
        (path := self._path("normalized", shared=True)).parent.mkdir(exist_ok=True)
        return self.processes.run(build_recipe, self.model, Recipe(), path, None, True).file

    def ranges_of(self, recipe: Recipe) -> Path | None:
        """Return the file of a recipe's ranges, which are collected the first time only."""
        if recipe.calibration is None:
            return None
        path, processes = self.ranges.path(recipe.calibration_key), self.processes
        if not path.exists():
            feeds = self.ranges.samples(recipe.calibration[1])
            timeout, threads = processes.clock.timeout * len(feeds), processes.target.threads
            file = self.model.file
            processes.builder.run(timeout, collect_ranges, file, recipe, feeds, threads, path)
        return path

    @cached_property
    def _shared_original(self) -> ModelFile:
        """A form of a large original that loads faster. It keeps the hash, which it stands for."""
        file, path = self.model.file, self._path("original", shared=True)
        if file.size > _WORTH_SHARING and not file.weights:
            path.parent.mkdir(exist_ok=True)
            with suppress(ChildError):
                shared = self.processes.run(share_weights, file, path)
                self._lasting.update(shared.weights, [path.name])
                return replace(shared, sha256=file.sha256, size=file.size)
        return file

    def _job(
        self, recipe: Recipe, shared: bool
    ) -> tuple[ModelFacts, Recipe, Path, Path | None, bool]:
        (path := self._path(recipe.graph_key, shared)).parent.mkdir(exist_ok=True)
        return self.model, recipe, path, self.ranges_of(recipe), shared

    def _collect_ahead(self) -> None:
        """Wait for a build, and keep its model, or else its failure for the trial that is due."""
        self.processes.builder.wait()
        for key, future in [*self._ahead.items()]:
            if (error := future.exception()) is None:
                self._built[key] = future.result()
            if not isinstance(error, ChildError):
                del self._ahead[key]

    def _path(self, graph_key: str, shared: bool) -> Path:
        scratch = self.processes.scratch
        return scratch / SHARED / f"{graph_key}.onnx" if shared else scratch / graph_key / CHAMPION

    def _make_room(self) -> None:
        built, size = self._built, self.model.file.size
        while len(built) >= _KEPT_MODELS or (
            len(built) > 1 and size + sum(each.file.size for each in built.values()) > _KEPT_BYTES
        ):
            self._remove(*built.popitem(last=False)[0])

    def _remove(self, graph_key: str, shared: bool) -> None:
        """Delete a model that is no longer kept, and the weights that no kept one shares."""
        folder = self._path(graph_key, shared).parent
        if not shared:
            shutil.rmtree(folder, ignore_errors=True)
            return
        kept = [each.file for each in self._built.values()]
        used = self._lasting.union(*((file.path.name, *file.weights) for file in kept))
        libraries = {file.library.path.stem for file in kept if file.library}
        for path in folder.iterdir():
            if path.name not in used and path.stem not in libraries:
                with suppress(OSError):  # Windows refuses while a session has it mapped.
                    path.unlink()
