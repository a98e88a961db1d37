"""The knob values worth trying next, by rule. Nothing here is random or keeps any state."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from autotune.space.knob import Knob
from autotune.space.potential import MINOR, potential
from autotune.space.precision import KEEP_FLOAT, QUANTIZE
from autotune.space.safer import more_in_float
from autotune.space.sites import ALL
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.ranking import best_trial
from autotune.store.records import Trial
from autotune.study.search.initial_recipes import Values

# As a constraint value: a quarter of the limit. Errors on new feeds have a long tail.
_NEAR_THE_LIMIT = -0.75
# A quantized trial within three quarters of the limit goes further, if that saves so much more.
_ROOM, _MORE_GAIN = -0.25, 1.05
# One that was over the limit is followed by one that should take this share of it.
_SAFER, _AFTER_A_MISS = 0.9, 0.75


def safer(space: Space, trial: Trial, misses: int = 0) -> Iterator[Values]:
    """Follow a trial that was over the limit, or in float and near it, with a safer form.

    Each of the `misses` in a row before it shows that the error falls less than was estimated.
    """
    now, result = space.settled(trial.recipe.knobs), trial.result
    if result.errors and QUANTIZE in trial.recipe.transforms:
        share = _SAFER * _AFTER_A_MISS**misses / (1 + max(result.excess, 0))
        if result.excess > 0 and (values := more_in_float(space, now, share)):
            yield values
    elif result.errors:
        for knob in space.free:
            if knob.safer and knob.name in now and result.excess > _NEAR_THE_LIMIT:
                higher = (value for value in knob.choices if int(value) > int(now[knob.name]))
                yield from (now | {knob.name: value} for value in higher)


def bolder(space: Space, trials: Sequence[Trial]) -> Iterator[Values]:
    """Quantize more of a best trial that is well within the limit, by bisection."""
    best = best_trial(trials)
    now = space.settled(best.recipe.knobs) if best else {}
    ranking = space.rankings.get(str(now.get(QUANTIZE)))
    if not (best and ranking and best.result.excess < _ROOM) or KEEP_FLOAT in space.pinned:
        return
    if best.result.errors and (1 + best.result.excess) * best.result.errors.tail_ratio**2 > 1:
        return  # The errors have so long a tail that the room is needed.
    high, rest = int(now.get(KEEP_FLOAT, 0)), now | {KEEP_FLOAT: 0}
    others = (space.settled(trial.recipe.knobs) for trial in trials if trial.finished)
    tried = (int(each.get(KEEP_FLOAT, 0)) for each in others if each | {KEEP_FLOAT: 0} == rest)
    useless = sum(group.gain <= 0 for group in ranking.groups)
    middle = (max([useless - 1, *(count for count in tried if count < high)]) + high + 1) // 2
    if ranking.gain(middle) > _MORE_GAIN * ranking.gain(high):
        yield now | {KEEP_FLOAT: middle}


def closing(space: Space, trials: Sequence[Trial]) -> Iterator[Values]:
    """Answer the gap of the best placed trial with the knobs that its operators call for."""
    if (trial := _best_placed(trials)) is None or trial.result.placement is None:
        return
    now, left = trial.recipe.knobs, {gap.op_type for gap in trial.result.placement.gap}
    called = [
        knob
        for knob in space.free
        if knob.name not in now and left and {"*", *left}.intersection(knob.closes)
    ]
    if not (moves := [_switched_on(space, knob) for knob in called]):
        return
    # Two changes may be needed before anything moves, so all that agree go first.
    together = (m for k, m in zip(called, moves, strict=True) if not (k.kernel or k.lossy))
    yield now | {name: value for move in together for name, value in move.items()}
    yield from (now | move for move in moves)


def steps(
    space: Space,
    start: Values,
    seeds: Mapping[str, Value],
    tries: Counter[tuple[str, Value]],
    *,
    first_pass: bool = False,
) -> Iterator[Values]:
    """Change one knob: first drop one of several kernels, then go to the least tried knob.

    Among those, the one that could save the most goes first. The `first_pass` has only knobs
    that were never changed, and no minor ones. `seeds` are the calibrated values, and `tries`
    counts the trials that had each value of each knob.
    """
    now = space.settled(start)
    knobs = [k for k in space.free if k.name in now and not space.negligible(k.name)]
    kernels = [k for k in knobs if k.kernel and now.get(k.name) is True]

    def order(knob: Knob, value: Value) -> tuple[int, float, int]:
        if len(kernels) > 1 and knob in kernels and not tries[knob.name, value] > 1:
            return -1, -1, 0
        elsewhere = sum(tries[knob.name, v] for v in knob.choices if v != now[knob.name])
        return elsewhere, -potential(space, knob, value), tries[knob.name, value]

    moves = [(order(k, v), k, v) for k in knobs for v in _next_to(k, now[k.name])]
    for (elsewhere, loss, _), knob, value in sorted(moves, key=lambda move: move[0]):
        if first_pass and (elsewhere > 0 or -loss <= MINOR):
            return
        # A kernel that is switched on starts from its calibrated values.
        own = {k: v for k, v in seeds.items() if k not in now}
        yield own | now | {knob.name: value}
        if knob.kernel and value is True:
            # Beside others of its kind, a site that lost alone may save a change of layout.
            variants = (k for k in space.free if k.kernel == knob.kernel and ALL in k.choices)
            yield own | now | {knob.name: value} | {k.name: ALL for k in variants}


def minor_flags(space: Space) -> Values:
    """Give another value to each session flag that seldom matters, if there are several."""
    flags = [
        k for k in space.free if k.stage == "session" and not (k.lossy or space.negligible(k.name))
    ]
    others = ((knob, _next_to(knob, knob.default)[0]) for knob in flags if len(knob.choices) > 1)
    found = {knob.name: value for knob, value in others if potential(space, knob, value) <= MINOR}
    return found if len(found) > 1 else {}


def around(start: Values, knobs: Sequence[Knob], max_changes: int) -> Iterator[Values]:
    """Walk all that is within some changes of `start`, the nearest first."""
    for count in range(1, max_changes + 1):
        for chosen in itertools.combinations(knobs, count):
            for values in itertools.product(*(knob.choices for knob in chosen)):
                yield start | {k.name: value for k, value in zip(chosen, values, strict=True)}


def everything(space: Space, values: Values, knobs: Sequence[Knob]) -> Iterator[Values]:
    """Walk the whole space, which is the only way to know that it is exhausted."""
    if not knobs:
        yield values
        return
    knob = knobs[0]
    for value in knob.choices if knob.active(values | space.pinned) else [knob.default]:
        yield from everything(space, values | {knob.name: value}, knobs[1:])


def toward(space: Space, start: Values, values: Values, max_changes: int | None) -> Values:
    """Make as many of the changes from `start` to `values` as `--max-changes` allows."""
    if max_changes is None:
        return values
    reached = start
    before, goal = space.changed(start), space.settled(values)
    for name in goal:
        after = space.changed(reached | {name: goal[name]})
        changes = {name for name, _ in before.items() ^ after.items()}
        if len(changes) <= max_changes:
            reached = after
    return reached


def nearest(knob: Knob, drawn: Value) -> Value:
    """Round a number to one of the knob's choices."""
    if knob.type != "int":
        return drawn
    return min(knob.choices, key=lambda value: abs(int(value) - int(drawn)))


def _switched_on(space: Space, knob: Knob) -> Values:
    """Switch a knob on; a kernel, at every site."""
    own = [k for k in space.free if knob.kernel and k.kernel == knob.kernel]
    widest = {k.name: ALL for k in own if ALL in k.choices}
    smallest = {k.name: k.choices[0] for k in own if k.parameter == "min_size"}
    other = [value for value in knob.choices if value != knob.default]
    return {knob.name: other[-1] if knob.first is None else knob.first} | widest | smallest


def _best_placed(trials: Sequence[Trial]) -> Trial | None:
    """Prefer a trial that is right, then the most arithmetic on the target, then the earliest."""
    placed = (trial for trial in trials if trial.result.placement)
    return max(placed, key=lambda trial: (bool(trial.gains), trial.offload), default=None)


def _next_to(knob: Knob, value: Value) -> list[Value]:
    """A number steps to its neighbours; anything else, to every other value."""
    if knob.type != "int":
        return [other for other in knob.choices if other != value]
    index = knob.choices.index(nearest(knob, value))
    return [other for other in knob.choices[max(index - 1, 0) : index + 2] if other != value]
