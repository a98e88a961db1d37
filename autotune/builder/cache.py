"""From recipes to models on disk. Only the last few stay there; others are rebuilt."""

from __future__ import annotations

import shutil
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.child.build_jobs import Built, build_recipe, collect_ranges
from autotune.builder.processes import Processes
from autotune.builder.ranges import RangeStore
from autotune.model.facts import ModelFacts, ModelFile
from autotune.model.feeds import Feeds
from autotune.space.recipe import Recipe, digest
from autotune.targets.plan import Plan

CHAMPION = "champion.onnx"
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
        self._built: OrderedDict[str, Built] = OrderedDict()

    def original(self, plan: Plan | None = None) -> Candidate:
        """Return the user's own file under a plan, by default the baseline's."""
        return Candidate(Recipe(), Built(self.model.file), plan or self.processes.target.plan())

    def build(self, recipe: Recipe) -> Candidate:
        """Build a recipe."""
        plan = self.processes.target.plan(recipe.session)
        if not recipe.changes_graph:
            return Candidate(recipe, Built(self.model.file), plan)
        key = recipe.graph_key
        if key not in self._built:
            self._make_room()
            (folder := self.processes.scratch / key).mkdir(exist_ok=True)
            try:
                arguments = self.model, recipe, folder / CHAMPION, self.ranges_of(recipe)
                self._built[key] = self.processes.run(build_recipe, *arguments)
            finally:
                if key not in self._built:
                    shutil.rmtree(folder, ignore_errors=True)
        self._built.move_to_end(key)
        return Candidate(recipe, self._built[key], plan)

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

    def _make_room(self) -> None:
        built, size = self._built, self.model.file.size
        while len(built) >= _KEPT_MODELS or (
            len(built) > 1 and size + sum(each.file.size for each in built.values()) > _KEPT_BYTES
        ):
            shutil.rmtree(self.processes.scratch / built.popitem(last=False)[0], ignore_errors=True)
