"""Record a full table of recipes for one model, on which samplers can be replayed.

Usage: python benchmarks/record.py STUDY_DIR TABLE.json

The study gives the model, its feeds, its space and its calibration. The table is every recipe of
as many of its knobs as fit: switches of the graph and of the session in turn, in the catalogs'
order, without regard to any result. The knobs that do not fit keep the value of the first recipe,
if they belong to the graph, and otherwise their default. Rows that TABLE.json has already are kept.
"""

from __future__ import annotations

import itertools
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from contender import open_session
from judge import LIMITS, worst_error
from pydantic import TypeAdapter

from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure import host
from autotune.measure import session as planned
from autotune.model.load import save
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.store import Store
from autotune.study.search.initial_recipes import exact_values
from autotune.study.state import KERNEL_CALIBRATION, PROBED
from autotune.targets.target import Target
from autotune.transforms.pipeline import Pipeline

MOST_RECIPES = 300
FEEDS = 3
PAIRS = 5
BLOCK_SECONDS = 0.004
RECIPE_SECONDS = 0.2
# The best of many noisy figures flatters its recipe, so this many at the top are measured afresh.
TOP, SESSIONS = 16, 3
# This one outlives its session, and all of a table is measured in one process.
LEFT_OUT = "denormal_as_zero"


def every_recipe(space: Space, seeds: KernelCalibration) -> dict[str, Recipe]:
    """Give each distinct recipe of a space, by key."""
    names, grid = [k.name for k in space.free], itertools.product(*(k.choices for k in space.free))
    recipes = (
        space.recipe(dict(zip(names, values, strict=True)), seeds.timings) for values in grid
    )
    return {recipe.key: recipe for recipe in recipes}


def narrowed(space: Space, seeds: KernelCalibration) -> Space:
    """Free one knob after another, for as long as the table stays small enough."""
    initial = exact_values(space) | seeds.values
    knobs = [knob for knob in space.free if knob.name != LEFT_OUT and not knob.optimizer]
    held = {
        k.name: initial.get(k.name, k.default) if k.stage == "graph" else k.default for k in knobs
    }
    space = replace(space, knobs=tuple(knobs), pinned=held, findings={})
    kernels = [k for k in knobs if k.kernel and not k.parameter]
    rewrites = [k for k in knobs if k.transform]
    flags = [k for k in knobs if k.stage == "session"]
    details = [k for k in knobs if k.kernel and k.parameter]
    for knob in filter(
        None, itertools.chain(*itertools.zip_longest(kernels, rewrites, flags, details))
    ):
        wider = replace(space, pinned={n: v for n, v in space.pinned.items() if n != knob.name})
        count = len(every_recipe(space, seeds))
        if count * 1.2 < MOST_RECIPES and count < len(every_recipe(wider, seeds)) <= MOST_RECIPES:
            space = wider
    return space


def block(session: Any, feed: dict[str, Any]) -> float:
    """Give the shortest run of a short block."""
    runs: list[float] = []
    while sum(runs) < BLOCK_SECONDS:
        start = time.perf_counter()
        session.run(None, feed)
        runs.append(time.perf_counter() - start)
    return min(runs)


class Recorder:
    """Holds a study's model and its baseline."""

    def __init__(self, spec: Spec, scratch: Path) -> None:
        assert spec.inputs and spec.threads
        self._spec, self._file, self._graph = spec, scratch / "model.onnx", ""
        self._pipeline = Pipeline(spec.model)
        self._feeds = [dict(np.load(file)) for file in sorted(spec.inputs.glob("*.npz"))[:FEEDS]]
        reference = open_session(spec.model, spec.threads, optimize=False)
        self._references = [reference.run(None, feed) for feed in self._feeds]
        self._baseline = open_session(spec.model, spec.threads)

    def row(self, recipe: Recipe, sessions: int = 1) -> list[float]:
        """Give a recipe's speed-up, and its error as a share of the limit."""
        if recipe.changes_graph and self._graph != recipe.graph_key:
            save(self._pipeline.build(recipe.transforms, recipe.choices)[0], self._file)
            self._graph = recipe.graph_key
        file, gains = self._file if recipe.changes_graph else self._spec.model, []
        for _ in range(sessions):
            session = planned.open_session(
                str(file), Target.of(self._spec).plan(recipe.session).data()
            )
            error = worst_error([session.run(None, feed) for feed in self._feeds], self._references)
            ratios, end = list[float](), time.monotonic() + RECIPE_SECONDS
            while len(ratios) < PAIRS or time.monotonic() < end:
                ratios.append(
                    block(self._baseline, self._feeds[0]) / block(session, self._feeds[0])
                )
            gains.append(np.median(ratios))
        share = min(error / LIMITS["strict"], 1e3)
        return [round(float(np.median(gains)), 3), float(f"{share:.1g}")]


def main(study: Path, table: Path) -> None:
    """Build, check and time every recipe."""
    with Store.open(study) as store:
        spec, probed, seeds = store.spec, store.get(PROBED), store.get(KERNEL_CALIBRATION)
    assert probed and seeds
    space = narrowed(probed.space, seeds)
    recipes = {key[:8]: recipe for key, recipe in every_recipe(space, seeds).items()}
    rows = json.loads(table.read_bytes())["rows"] if table.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        recorder, again = Recorder(spec, Path(scratch)), set[str]()
        for key in sorted(recipes.keys() - rows, key=lambda key: recipes[key].graph_key):
            rows[key] = recorder.row(recipes[key])
        while due := {*sorted(rows, key=lambda key: -rows[key][0])[:TOP]} - again:
            for key in sorted(due, key=lambda key: recipes[key].graph_key):
                rows[key] = recorder.row(recipes[key], SESSIONS)
            again |= due
    data = TypeAdapter(tuple[Space, KernelCalibration]).dump_python(
        (space, seeds), mode="json", exclude_defaults=True
    )
    for knob in data[0]["knobs"]:
        knob |= {"why": "", "source": ""}
    head = {"version": 1, "processor": host.processor(), "space": data[0], "seeds": data[1]}
    table.write_text(json.dumps(head | {"rows": rows}, separators=(",", ":")) + "\n", "utf-8")
    print(table, len(rows), "recipes of", ", ".join(knob.name for knob in space.free))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
