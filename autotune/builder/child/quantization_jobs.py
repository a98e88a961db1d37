"""Builder jobs for mixed precision: what quantizing each node saves and costs."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.child.build_jobs import pipeline_of, stored_ranges
from autotune.builder.ranges import FeedFile
from autotune.model.facts import ModelFile
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.space.precision import QUANTIZE, Group
from autotune.space.recipe import Recipe


def node_names(source: ModelFile) -> list[str]:
    """Name every node of the normalized graph."""
    return [str(node.name) for node in pipeline_of(source).build({}, {})[0].graph.all_nodes()]


@dataclass(frozen=True)
class Savings:
    """The seconds of a whole run, and for each recipe those that each timed node would save."""

    run_seconds: float
    saved: tuple[dict[str, float], ...]
    # Whether each recipe has nodes that could not be timed.
    untimed: tuple[bool, ...]


def time_nodes(
    source: ModelFile,
    recipes: tuple[Recipe, ...],
    feed: FeedFile,
    threads: int | None,
    seconds: float,
) -> Savings:
    """Time nodes alone, in float and as each recipe quantizes them. All share one float graph."""
    from autotune.builder.child.node_times import NodeTimer
    from autotune.transforms.quantization.scheme import Scheme
    from autotune.transforms.quantization.sites import select

    end, first = time.monotonic() + seconds, recipes[0]
    model, _, kept = pipeline_of(source).in_float(
        first.transforms, first.choices, first.float_nodes
    )
    timer = NodeTimer(model, feed.read(), threads)
    schemes = [Scheme.of(recipe.transforms[QUANTIZE]) for recipe in recipes]
    sites = [select(model, scheme, kept)[0] for scheme in schemes]
    saved = timer.savings(schemes, sites, end)
    untimed = (len(each) < len(nodes) for each, nodes in zip(saved, sites, strict=True))
    return Savings(timer.run_seconds, tuple(saved), tuple(untimed))


@dataclass(frozen=True)
class Ranked:
    """Groups in order, how many must stay in float, and the feeds that each was measured on."""

    groups: tuple[Group, ...]
    needed: int
    feeds: int


def rank_nodes(
    source: ModelFile,
    recipe: Recipe,
    ranges: Path | None,
    saved: dict[str, float] | None,
    feeds: tuple[FeedFile, ...],
    rules: Rules,
    limits: Limits,
    threads: int | None,
    seconds: float,
    forced: bool = False,
) -> Ranked:
    """Measure each group's error, and find how far down the ranking the limits are met.

    `saved` gives seconds by node; without it, groups are ranked by the bytes that they save.
    """
    from autotune.builder.child.sensitivity import SensitivityProbe
    from autotune.transforms.quantization.scheme import Scheme

    end = time.monotonic() + seconds
    model, _, kept = pipeline_of(source).in_float(
        recipe.transforms, recipe.choices, recipe.float_nodes
    )
    scheme = Scheme.of(recipe.transforms[QUANTIZE])
    probe = SensitivityProbe(
        model, scheme, kept, stored_ranges(ranges, source, recipe), saved, threads, forced=forced
    )
    return Ranked(*probe.rank([file.read() for file in feeds], rules, limits, end))
