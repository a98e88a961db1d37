"""Planning quantization: which modes can win here, and which nodes should stay in float."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from autotune.builder.child.quantization_jobs import rank_nodes, time_nodes
from autotune.builder.ranges import FeedFile
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.space.evidence import Finding
from autotune.space.precision import KEEP_FLOAT, OFF, QUANTIZE, Ranking
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.study.search.initial_recipes import (
    SMALLEST,
    Values,
    exact_values,
    wants_size,
    wants_time,
    weights_in_reach,
)
from autotune.targets.readback import plain_error


@dataclass(frozen=True)
class _Form:
    """One way to use a mode. Its saving counts for less by the `handicap` of being less exact."""

    values: Values
    handicap: float = 1.0


_DYNAMIC: Values = {QUANTIZE: "dynamic", "quantize.operators": "all", "quantize.pointwise": True}
_PLAIN: Values = {"quantize.per_row": False, "quantize.smoothing": 0, "quantize.outliers": 0}
_PACKED: Values = {QUANTIZE: "weight_only", "quantize.accuracy_level": 4}
# Each mode's most exact form and its fastest. A handicap is about a form's error over the first's.
_FORMS = (
    _Form(_DYNAMIC | {"quantize.rotation": 32}),
    _Form(_DYNAMIC | {"quantize.rotation": 16, "quantize.per_row": False}, 1.6),
    _Form(_DYNAMIC | _PLAIN, 3.5),
    _Form({QUANTIZE: "static_qdq", "quantize.operators": "all"}, 3.5),
    _Form(_PACKED),
    _Form(_PACKED | {"quantize.block_size": 128}, 1.3),
    _Form(_PACKED | {"quantize.block_size": 128, "quantize.bits": 4}, 8),
    _Form({QUANTIZE: "float16"}),
)
# Both static modes come down to the same kernels.
_SAME_KERNELS = {"static_operators": "static_qdq"}
# A mode that saves less than this share of a run cannot be told from noise.
_WORTHWHILE = 0.04
_TIMING_SHARE = 0.3
# A job stops by itself at this share of its time, since at the deadline its work is lost.
_OWN_STOP = 0.85
_MOST_RANKINGS = 3
# A faster form is ranked too if the last took under `_ROOM` of the limit and `_CHEAP` of the time.
_ROOM = 0.4
_CHEAP = 0.2
_CLEARLY_MORE = 1.15


class QuantizationPlanner:
    """Adds rankings to a space, within the deadline, and drops modes that cannot win."""

    def __init__(self, evaluator: TargetEvaluator, space: Space) -> None:
        self._evaluator = evaluator
        self._builds = evaluator.builds
        self._processes = evaluator.builds.processes
        self._spec = evaluator.spec
        arguments = space.arguments | {QUANTIZE: {"store_once": True, "tied": True}}
        self._space = replace(space, arguments=arguments)
        self._pinned = space.pinned.get(QUANTIZE)
        self._rankings: dict[str, Ranking] = {}
        self._notes: list[str] = []
        self._hopeless: set[str] = set()
        self._likeliest: Values = {}

    def run(self) -> Space:
        """Return the space to search. What time does not allow is left unranked."""
        try:
            if wants_size(self._spec.aims):
                mode = str(self._pinned or "weight_only")
                self._rank(weights_in_reach(self._space) | {QUANTIZE: mode} | SMALLEST, None)
            if not self._processes.target.local:
                self._rank_unseen()
            elif wants_time(self._spec.aims) and not (self._pinned and self._rankings):
                self._rank_by_time()
        except OutOfTime:
            self._notes.append("The time for ranking nodes ran out; a larger --budget gives more.")
        except ChildError as error:
            self._notes.append(f"Nodes could not be ranked: {plain_error(str(error))}.")
        return self._fitted()

    def _rank_unseen(self) -> None:
        """Nodes are timed on this CPU only. Elsewhere their size stands in for their time."""
        target = self._processes.target
        form = self._space.adopted(target.profile.first or {QUANTIZE: "dynamic"})
        self._space = replace(self._space, form=form)
        mode = self._pinned or form.get(QUANTIZE, "dynamic")
        timed = self._evaluator.conditions.measures("latency")
        if wants_time(self._spec.aims) and timed and mode not in self._rankings:
            self._rank(exact_values(self._space) | form | {QUANTIZE: str(mode)}, None)

    def _rank_by_time(self) -> None:
        forms = self._forms()
        feed = FeedFile.write(self._builds.feeds.typical, self._processes.scratch / "timed.npz")
        recipes, seconds = tuple(self._recipe(f.values) for f in forms), self._left(_TIMING_SHARE)
        file, limit = self._builds.model.file, self._processes.clock.timeout + seconds
        with self._processes.timing_lock.take():
            savings = self._processes.builder.run(
                limit, time_nodes, file, recipes, feed, self._spec.threads, seconds
            )
        gains = [sum(max(each, 0) for each in saved.values()) for saved in savings.saved]
        least = 0 if self._pinned else _WORTHWHILE * savings.run_seconds
        modes = [str(form.values[QUANTIZE]) for form in forms]
        hopeful = [i for i, gain in enumerate(gains) if gain >= least]
        untimed = [i for i, some in enumerate(savings.untimed) if some]
        self._hopeless = set(modes) - {modes[i] for i in (*hopeful, *untimed)}
        if self._hopeless:
            losers = ", ".join(mode for mode in dict.fromkeys(modes) if mode in self._hopeless)
            self._notes.append(
                f"These kinds of quantization would save under {_WORTHWHILE:.0%} of a run here: "
                f"{losers}."
            )
        # Nodes in loops cannot be timed alone, so there the first form is ranked anyway.
        order = sorted(hopeful, key=lambda i: -gains[i] / forms[i].handicap) or untimed[:1]
        self._likeliest = forms[order[0]].values if order else {}
        waiting = [i for i in order if modes[i] not in self._rankings]
        best = 0.0
        for _ in range(_MOST_RANKINGS):
            if not waiting:
                return
            index = waiting.pop(0)
            ranking = self._rank(forms[index].values, savings.saved[index], savings.run_seconds)
            best = max(best, ranking.gain(ranking.seed))
            whole = all(group.gain <= 0 for group in ranking.groups[: ranking.seed])
            if whole and ranking.strain(0) < _ROOM and ranking.seconds < self._left(_CHEAP):
                # With room to spare, a less exact form may fit as well.
                near = (i for i in waiting if forms[i].handicap * ranking.strain(0) < 1)
                fastest = sorted(near, key=lambda i: -gains[i])[:1]
                waiting = [i for i in fastest if gains[i] > _CLEARLY_MORE * best]
            elif best > gains[order[0]] / 2 or ranking.seconds > self._left(1):
                return
            else:
                # This form had to give up a lot, and a less exact one will give up more.
                waiting = [i for i in waiting if gains[i] / forms[i].handicap > best]

    def _forms(self) -> list[_Form]:
        """List the forms that differ, given what the user has pinned."""
        exact, distinct = exact_values(self._space), dict[str, _Form]()
        mode = str(self._pinned)
        for form in _FORMS:
            if not self._pinned or form.values[QUANTIZE] == _SAME_KERNELS.get(mode, mode):
                values = exact | form.values | ({QUANTIZE: mode} if self._pinned else {})
                distinct.setdefault(self._recipe(values).graph_key, replace(form, values=values))
        return list(distinct.values())

    def _rank(self, values: Values, saved: dict[str, float] | None, run: float = 0) -> Ranking:
        builds, processes, start = self._builds, self._processes, time.monotonic()
        recipe = self._recipe(values)
        ranges = builds.ranges_of(recipe)
        search = enumerate(builds.feeds.search)
        feeds = tuple(FeedFile.write(f, processes.scratch / f"ranking_{i}.npz") for i, f in search)
        seconds = self._left(_OWN_STOP)
        ranked = processes.builder.run(
            processes.clock.timeout + seconds,
            rank_nodes,
            source=builds.model.file,
            recipe=recipe,
            ranges=ranges,
            saved=saved,
            feeds=feeds,
            rules=self._evaluator.checker.rules,
            limits=self._evaluator.conditions.limits.for_search(),
            threads=self._spec.threads,
            seconds=seconds,
            # A mode that the user asked for is used even where it does not pay.
            forced=bool(self._pinned),
        )
        ranking = Ranking(
            knobs=self._space.adopted(values),
            by_size=saved is None,
            groups=ranked.groups,
            seed=ranked.needed,
            feeds=ranked.feeds,
            seconds=round(time.monotonic() - start, 1),
            run_seconds=run,
        )
        mode = str(values[QUANTIZE])
        both = [ranking, *filter(None, [self._rankings.get(mode)])]
        better = max(both, key=lambda each: each.gain(each.seed))
        self._rankings[mode] = replace(better, seconds=sum(each.seconds for each in both))
        return ranking

    def _recipe(self, values: Values) -> Recipe:
        return self._space.recipe(values, {})

    def _left(self, share: float) -> float:
        return share * min(self._processes.clock.remaining(), self._spec.budget)

    def _fitted(self) -> Space:
        """Give the mode knob the modes that can win, and the ranking knob its length."""
        space, findings = self._space, dict(self._space.findings)
        hopeless = set() if wants_size(self._spec.aims) else self._hopeless
        longest = max((len(ranking.groups) for ranking in self._rankings.values()), default=0)
        knobs = {knob.name: knob for knob in space.knobs}
        modes = [m for m in knobs[QUANTIZE].choices if _SAME_KERNELS.get(str(m), m) not in hopeless]
        first = self._likeliest.get(QUANTIZE, knobs[QUANTIZE].first)
        fitted = {"values": tuple(modes), "first": first if first in modes else None}
        knobs[QUANTIZE] = knobs[QUANTIZE].model_copy(update=fitted)
        if KEEP_FLOAT in knobs:
            knobs[KEEP_FLOAT] = knobs[KEEP_FLOAT].model_copy(update={"values": (*range(longest),)})
        for name, knob in list(knobs.items()):
            alive = any(mode != OFF and knob.active({QUANTIZE: mode}) for mode in modes)
            if knob.transform == QUANTIZE and not alive:
                findings[name] = Finding(False, "no mode that uses it is faster on this processor")
                del knobs[name]
        unfit = [mode for mode, r in self._rankings.items() if r.groups and not r.gain(r.seed)]
        notes = [f"As {mode}, no group of nodes both gains and fits the limit." for mode in unfit]
        # Without the time for a ranking, the search still starts from the form that was timed.
        unranked = {} if self._rankings else space.adopted(self._likeliest)
        return replace(
            space,
            knobs=tuple(knobs.values()),
            findings=findings,
            rankings=dict(sorted(self._rankings.items(), key=lambda item: _promise(item[1]))),
            precision_notes=(*self._notes, *notes),
            form=space.form or unranked,
        )


def _promise(ranking: Ranking) -> tuple[bool, float]:
    """The search takes rankings in order: the one for size, then those that save the most time."""
    return not ranking.by_size, -ranking.gain(ranking.seed)


def quantizes(space: Space) -> bool:
    """Tell whether any recipe of a space is quantized."""
    return any(k.name == QUANTIZE for k in space.knobs) and space.pinned.get(QUANTIZE) != OFF
