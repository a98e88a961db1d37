"""Taking out of a finalist the one setting that makes it fail on a stress input."""

from __future__ import annotations

from contextlib import suppress

from autotune.measure.child import ChildError
from autotune.study.context import Context
from autotune.study.finalize.ablate import Ablated, without


def repair(study: Context, failed: Ablated, reason: str) -> Ablated | None:
    """Find the recipe that is right without the setting to blame, if anything is left of it.

    Where quantization is to blame, the search has safer trials to offer instead.
    """
    bench, recipe = study.bench, failed.recipe
    knobs = [k for k in study.space.free if k.name in recipe.knobs and not (k.lossy or k.unless)]
    graph = [knob.name for knob in knobs if knob.stage == "graph"]
    # Preparing the graph may itself be the cause, and only the original file is free of that.
    attempts = [*([knob.name] for knob in knobs), *[graph] * (len(graph) > 1)]
    for names in attempts:
        with suppress(ChildError):
            candidate = study.build(without(study, recipe, names))
            if not bench.checker.survives(candidate, bench.limits):
                continue
            if candidate.fingerprint == bench.default.fingerprint:
                return None
            with bench.processes.worker() as worker:
                result = bench.check(candidate, worker)
            if result.status == "measured" and result.errors:
                removed = failed.removed | {", ".join(names): reason}
                return Ablated(candidate.recipe, result.errors, result.placement, {}, removed)
    return None
