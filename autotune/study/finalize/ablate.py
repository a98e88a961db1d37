"""Taking out the settings that do not earn their place in the leader."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from autotune.measure.child import ChildError
from autotune.objective.errors import Errors
from autotune.objective.metrics import EXACT
from autotune.objective.resource_limits import over_resource_limit
from autotune.report.history import worth_in_search
from autotune.space.recipe import Recipe
from autotune.store.records import Result, Trial
from autotune.study.budget import MAX_GROWTH
from autotune.study.context import Context
from autotune.targets.placement import Placement

# A setting stays if the leader loses more than this without it. Flags have to show more,
# because most do nothing and each is one more thing to deploy.
_GRAPH_LOSS = 0.01
_FLAG_LOSS = 0.03
# A setting that grows the file has to be shown to be worth this much.
_GROWTH_LOSS = 0.02
# A loss that the search measured counts as proved from here; a smaller one is measured again.
_CLEAR_LOSS = 0.05
# A setting that keeps the error down earns its place too, unless the error stays this small a
# share of the limits without it.
_ERROR_GROWTH = 1.25
_HARMLESS = 0.1


@dataclass
class Ablated:
    """The simplest recipe so far, its errors, and what each knob that stayed is worth."""

    recipe: Recipe
    errors: Errors
    placement: Placement | None
    worth: dict[str, float] = field(default_factory=dict)
    # The knobs that were taken out for being wrong, each with the reason.
    removed: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, trial: Trial) -> Ablated:
        """Start from a trial that was right."""
        assert trial.result.errors is not None
        return cls(trial.recipe, trial.result.errors, trial.result.placement)


def simplify(study: Context, leader: Trial, state: Ablated, *, safer_than: float) -> None:
    """Drop knobs one by one, updating `state`, which is usable whenever time runs out.

    Each simpler recipe is compared with the unsimplified leader, so small losses cannot add up.
    None may take `safer_than` of the quality limits, or more.
    """
    used = study.bench.limits.used(state.errors)
    safer_than = min(safer_than, max(used * _ERROR_GROWTH, _HARMLESS))
    for names, allowed in _attempts(study, leader.recipe, state):
        simpler = without(study, state.recipe, names)
        if simpler.key == state.recipe.key:
            state.recipe = simpler
            continue
        kept, result = 1 / (worth_in_search(study.space, study.store.trials(), names) or 1), None
        if kept > 1 - _CLEAR_LOSS:
            kept, result = _measure(study, leader.recipe, simpler, allowed)
        right = result and result.errors and study.bench.limits.used(result.errors) < safer_than
        if right and kept >= 1 - allowed:
            assert result and result.errors
            state.recipe, state.errors, state.placement = simpler, result.errors, result.placement
        elif 0 < kept < 1 and len(names) == 1:
            state.worth[names[0]] = 1 / kept
    # A knob that stayed may have acted only through one that went later.
    for name in list(state.recipe.knobs):
        if (simpler := without(study, state.recipe, [name])).key == state.recipe.key:
            state.recipe = simpler


def without(study: Context, recipe: Recipe, names: Sequence[str]) -> Recipe:
    """Take some knobs out of a recipe."""
    values = {name: value for name, value in recipe.knobs.items() if name not in names}
    return study.space.recipe(values, study.seeds.timings)


def _attempts(study: Context, recipe: Recipe, state: Ablated) -> Iterator[tuple[list[str], float]]:
    """Put the settings that grow the file first, since there may be no time for the others."""
    pending = list(_droppable(study, recipe))
    for attempt in [each for each in pending if each[1] == _GRAPH_LOSS]:
        if _grows(study, state.recipe, attempt[0]):
            pending.remove(attempt)
            yield attempt[0], _GROWTH_LOSS
    yield from pending


def _grows(study: Context, recipe: Recipe, names: Sequence[str]) -> bool:
    try:
        size = study.build(recipe).file.size
        if size <= MAX_GROWTH * study.bench.model.file.size:
            return False
        return size > MAX_GROWTH * study.build(without(study, recipe, names)).file.size
    except ChildError:
        return False


def _droppable(study: Context, recipe: Recipe) -> Iterator[tuple[list[str], float]]:
    """Order the attempts by their chance: all flags at once, each flag, then the graph."""
    knobs = [knob for knob in study.space.free if knob.name in recipe.knobs]
    flags = [knob.name for knob in knobs if knob.stage == "session"]
    if len(flags) > 1:
        yield flags, _FLAG_LOSS
    yield from (([name], _FLAG_LOSS) for name in flags)
    seeded = study.seeds.values
    # A calibrated threshold or a margin of safety is a part of its kernel, not a setting beside it.
    parts = {k.name for k in knobs if k.safer or (k.unless and k.name in seeded)}
    graph = [knob for knob in knobs if knob.stage == "graph" and knob.name not in parts]
    graph.sort(key=lambda knob: knob.first is not None or knob.name in seeded)
    yield from (([knob.name], _GRAPH_LOSS) for knob in graph)


def _measure(
    study: Context, leader: Recipe, simpler: Recipe, allowed: float
) -> tuple[float, Result | None]:
    """Return the least share of the leader's gains that a recipe keeps; 0 if it is not right."""
    bench, enough = study.bench, 1 - allowed
    try:
        with bench.processes.worker() as worker:
            full, candidate = study.build(leader), study.build(simpler)
            result = bench.check(candidate, worker)
        if result.status != "measured":
            return 0, None
        if candidate.fingerprint == full.fingerprint:
            return 1, result
        looks = [bench.look(candidate, full)]
        if (
            all(objective.metric in EXACT for objective in study.objectives)
            and not bench.resource_limits
        ):
            return min(study.gains(looks[0])), result
        # One process can be off by a tenth, so it takes two out of three to drop a setting, and
        # as many to keep one that grows the file, unless the loss is plain.
        first = min(study.gains(looks[0]))
        if first >= (1 - 2 * _CLEAR_LOSS if allowed == _GROWTH_LOSS else enough):
            looks.append(bench.look(candidate, full))
            if (min(study.gains(looks[1])) >= enough) != (first >= enough):
                looks.append(bench.look(candidate, full))
    except ChildError:
        return 0, None
    if over_resource_limit(bench.resource_limits, looks[0]):
        return 0, None
    return median(min(study.gains(look)) for look in looks), result
