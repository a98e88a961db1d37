"""Ablation: taking out of a trial the settings that gain nothing, or that make it wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median

from autotune.builder.cache import Candidate
from autotune.evaluate.protocol import FinalEvaluator
from autotune.evaluate.records import MAX_GROWTH, Finalist
from autotune.measure.child import ChildError
from autotune.native.settings import MARGIN
from autotune.objective.limits import SEARCH_SHARE
from autotune.objective.metrics import EXACT
from autotune.objective.resource_limits import over_resource_limit
from autotune.report.history import comparable, worth_in_search
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.space.safer import larger_margins
from autotune.store.records import Result, Trial
from autotune.study.context import Study

# A setting stays if the trial loses more than this without it. Flags have to show more,
# because most do nothing and each is one more thing to deploy.
_GRAPH_LOSS = 0.01
_FLAG_LOSS = 0.03
# A setting that grows the file has to be shown to be worth this much.
_GROWTH_LOSS = 0.02
# A loss that the search measured counts as proved from here; a smaller one is measured again.
_CLEAR_LOSS = 0.05
# A setting that keeps the error down stays too, unless the error stays this small a
# share of the limits without it.
_ERROR_GROWTH = 1.25
_HARMLESS = 0.1


def ablate(
    study: Study[FinalEvaluator], finalist: Finalist, trials: Sequence[Trial], safer_than: float
) -> Iterator[Finalist]:
    """Drop knobs one by one, and yield the finalist after each, since time may run out.

    Each simpler recipe is compared with the whole one, so small losses cannot add up. None may
    take `safer_than` of the quality limits, or more.
    """
    whole, used = finalist.recipe, study.conditions.limits.used
    safer_than = min(safer_than, max(used(finalist.errors) * _ERROR_GROWTH, _HARMLESS))
    for names, allowed in _attempts(study, whole, only_growth=finalist.early):
        simpler = _without(study, finalist.recipe, names)
        if simpler.key == finalist.recipe.key:
            yield (finalist := replace(finalist, recipe=simpler))
            continue
        alike = comparable(study.space, trials, finalist.recipe, names)
        kept, result = 1 / (worth_in_search(study.space, alike, names) or 1), None
        if kept > 1 - _CLEAR_LOSS:
            kept, result = _measure(study, whole, simpler, allowed)
        if result and result.errors and used(result.errors) < safer_than and kept >= 1 - allowed:
            yield (finalist := _with(finalist, simpler, result))
        elif 0 < kept < 1 and len(names) == 1:
            yield (finalist := replace(finalist, worth=finalist.worth | {names[0]: 1 / kept}))
    # A knob that stayed may have acted only through one that went later.
    for name in finalist.recipe.knobs:
        if (simpler := _without(study, finalist.recipe, [name])).key == finalist.recipe.key:
            yield (finalist := replace(finalist, recipe=simpler))


def repair(study: Study[FinalEvaluator], failed: Finalist, reason: str) -> Finalist | None:
    """Take out the setting that fails on a stress input, and name it in `removed`.

    If nothing is left without it, the result keeps the `reason` as its breach.
    Where quantization is to blame, the search has safer trials to offer instead.
    """
    evaluator, own = study.evaluator, failed.recipe.knobs
    if safer := with_more_margin(study, failed, evaluator.survives):
        return safer
    with suppress(ChildError):
        exact = _without(study, failed.recipe, [k.name for k in study.space.free if k.lossy])
        if QUANTIZE in own and evaluator.survives(evaluator.build(exact)):
            return None
    knobs = [k for k in study.space.free if k.name in own and not (k.lossy or k.unless)]
    graph = [knob.name for knob in knobs if knob.stage == "graph"]
    # Normalizing the graph may itself be the cause, and only the original file is free of that.
    for names in (*([knob.name] for knob in knobs), *[graph] * (len(graph) > 1)):
        with suppress(ChildError):
            candidate = evaluator.build(_without(study, failed.recipe, names))
            if not evaluator.survives(candidate):
                continue
            removed = failed.removed | {", ".join(names): reason}
            if candidate.fingerprint == study.conditions.fingerprint:
                return replace(failed, removed=removed, breach=reason)
            if (result := evaluator.check(candidate)).status == "measured":
                study.progress.say(f"#{failed.trial} goes on without {', '.join(names)}.")
                return replace(_with(failed, candidate.recipe, result), worth={}, removed=removed)
    return None


def with_more_margin(
    study: Study[FinalEvaluator],
    failed: Finalist,
    passes: Callable[[Candidate], bool] = lambda _: True,
    used: float = 0,
) -> Finalist | None:
    """Let native kernels round less, since other inputs can have larger errors than the feeds.

    A margin that leaves too much of an error that `used` this share of the limit is passed over.
    """
    evaluator, own = study.evaluator, failed.recipe.knobs
    enough = larger_margins(study.space, own, SEARCH_SHARE / max(used, SEARCH_SHARE))
    for margin in enough or larger_margins(study.space, own)[-1:]:
        recipe = study.space.recipe(own | {MARGIN: margin}, study.kernels.timings)
        with suppress(ChildError):
            before, built = evaluator.build(failed.recipe).fingerprint, evaluator.build(recipe)
            is_new = built.fingerprint != before and passes(built)
            if is_new and (result := evaluator.check(built)).status == "measured":
                study.progress.say(f"#{failed.trial} goes on with {MARGIN}={margin}.")
                return _with(failed, recipe, result)
    return None


def _with(finalist: Finalist, recipe: Recipe, result: Result) -> Finalist:
    assert result.errors is not None
    return replace(finalist, recipe=recipe, errors=result.errors, placement=result.placement)


def _without(study: Study[FinalEvaluator], recipe: Recipe, names: Sequence[str]) -> Recipe:
    values = {name: value for name, value in recipe.knobs.items() if name not in names}
    return study.space.recipe(values, study.kernels.timings)


def _attempts(
    study: Study[FinalEvaluator], recipe: Recipe, *, only_growth: bool
) -> Iterator[tuple[list[str], float]]:
    """Yield knobs to drop, each with the loss allowed.

    What grows the file or changes nothing goes first, since there may be no time for the rest. That
    is ordered by its chance: all flags at once, each flag, then the graph.
    """
    knobs, calibrated = (
        [k for k in study.space.free if k.name in recipe.knobs],
        study.kernels.values,
    )
    # A calibrated threshold or a margin of safety is a part of its kernel, not a setting beside it.
    parts = {k.name for k in knobs if k.safer or (k.unless and k.name in calibrated)}
    graph = [knob for knob in knobs if knob.stage == "graph" and knob.name not in parts]
    graph.sort(key=lambda knob: knob.first is not None or knob.name in calibrated)
    others = []
    for knob in graph:
        if _grows(study, recipe, knob.name):
            yield [knob.name], _GROWTH_LOSS
        elif knob.first is None and knob.transform and _changes_nothing(study, recipe, knob.name):
            yield [knob.name], _GRAPH_LOSS
        else:
            others.append(knob.name)
    if only_growth:
        return
    flags = [knob.name for knob in knobs if knob.stage == "session"]
    if len(flags) > 1:
        yield flags, _FLAG_LOSS
    yield from (([name], _FLAG_LOSS) for name in flags)
    yield from (([name], _GRAPH_LOSS) for name in others)


def _grows(study: Study[FinalEvaluator], recipe: Recipe, name: str) -> bool:
    with suppress(ChildError):
        size = study.evaluator.build(recipe).file.size
        if size > MAX_GROWTH * study.conditions.model.file.size:
            return (
                size > MAX_GROWTH * study.evaluator.build(_without(study, recipe, [name])).file.size
            )
    return False


def _changes_nothing(study: Study[FinalEvaluator], recipe: Recipe, name: str) -> bool:
    """A transform that there was no time to probe may have found nothing to change."""
    with suppress(ChildError):
        whole, simpler = map(study.evaluator.build, (recipe, _without(study, recipe, [name])))
        return whole.fingerprint == simpler.fingerprint
    return False


def _measure(
    study: Study[FinalEvaluator], whole: Recipe, simpler: Recipe, allowed: float
) -> tuple[float, Result | None]:
    """Return the least share of the whole recipe's gains that one keeps; 0 if it is not right."""
    evaluator, limits, enough = study.evaluator, study.conditions.resource_limits, 1 - allowed
    try:
        result = evaluator.check(evaluator.build(simpler))
        if result.status != "measured":
            return 0, None
        if result.fingerprint == evaluator.build(whole).fingerprint:
            return 1, result
        looks = [evaluator.time(simpler, whole)]
        first = min(study.gains(looks[0]))
        if all(objective.metric in EXACT for objective in study.objectives) and not limits:
            return first, result
        # One process can be off by a tenth, so it takes two out of three to drop a setting, and
        # as many to keep one that grows the file, unless the loss is plain.
        if first >= (1 - 2 * _CLEAR_LOSS if allowed == _GROWTH_LOSS else enough):
            looks.append(evaluator.time(simpler, whole))
            if (min(study.gains(looks[1])) >= enough) != (first >= enough):
                looks.append(evaluator.time(simpler, whole))
    except ChildError:
        return 0, None
    if over_resource_limit(limits, looks[0]):
        return 0, None
    return median(min(study.gains(look)) for look in looks), result
