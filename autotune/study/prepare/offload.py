"""The facts that placement knobs are judged on: the gap, tiny partitions, float16's range."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from autotune.builder.cache import BuildCache
from autotune.builder.child.value_jobs import find_overflow
from autotune.builder.ranges import FeedFile
from autotune.evaluate.placement import ProviderPlacer
from autotune.measure.child import ChildError
from autotune.space.arguments import Arguments
from autotune.space.evidence import Offload
from autotune.space.recipe import Recipe
from autotune.targets.placement import Partition

# Of the arithmetic.
_TINY = 0.05
_OBSERVED_FEEDS = 2


def probe_offload(
    builds: BuildCache,
    transforms: Arguments,
    rewrites: Sequence[str],
) -> Offload:
    """Place the model after some transforms. If it does not compile, any operator may be why.

    The gap also has what is left after the `rewrites`, which bring operators of their own.
    """
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    placer, profile = ProviderPlacer(processes, model.file, feeds.typical), processes.target.profile
    gap, keepable = tuple(model.operators), {}
    with suppress(ChildError):
        candidate = builds.build(Recipe(transforms=transforms))
        gap = tuple(dict.fromkeys(each.op_type for each in placer.of(candidate).gap))
        if (how := profile.keep_on_cpu) and (transforms or not placer.renames):
            keepable["small_partitions"] = _tiny(placer.partitions(candidate), how.by == "operator")
    with suppress(ChildError):
        recipe = Recipe(transforms=transforms | {name: {} for name in rewrites})
        after = [each.op_type for each in placer.of(builds.build(recipe)).gap]
        gap = tuple(dict.fromkeys((*gap, *after)))
    if profile.keep_on_cpu and profile.float16:
        some = enumerate(feeds.search[:_OBSERVED_FEEDS])
        files = tuple(FeedFile.write(f, processes.scratch / f"observed_{i}.npz") for i, f in some)
        with suppress(ChildError):
            nodes = processes.run(find_overflow, model.file, transforms, files)
            keepable["overflow"] = (Partition(0, tuple(nodes)),)
    return Offload(gap, keepable)


def _tiny(partitions: list[Partition], by_operator: bool) -> tuple[Partition, ...]:
    """Where only whole operators can be kept, those of a large partition must not be."""
    large = [each for each in partitions if each.share >= _TINY]
    needed = {op_type for each in large for _, op_type in each.nodes} if by_operator else set()
    tiny = (each for each in partitions if large and each.share < _TINY)
    return tuple(each for each in tiny if needed.isdisjoint(op for _, op in each.nodes))
