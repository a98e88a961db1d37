"""Planning quantization: which modes can win here, and which nodes should stay in float."""

from __future__ import annotations

import time
from dataclasses import replace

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

# The form of each mode that is likeliest to be faster.
_FOR_TIME: dict[str, Values] = {
    "dynamic": {},
    "static_qdq": {"quantize.operators": "all"},
    "weight_only": {"quantize.accuracy_level": 4},
    "float16": {},
}
# Both static modes come down to the same kernels.
_SAME_KERNELS = {"static_operators": "static_qdq"}
# A mode that saves less than this share of a run cannot be told from noise.
_WORTHWHILE = 0.04
_TIMING_SHARE = 0.3
# A job stops by itself at this share of its time, since at the deadline its work is lost.
_OWN_STOP = 0.85


class QuantizationPlanner:
    """Adds rankings to a space, within the deadline, and drops modes that cannot win."""

    def __init__(self, evaluator: TargetEvaluator, space: Space) -> None:
        self._evaluator = evaluator
        self._builds = evaluator.builds
        self._processes = evaluator.builds.processes
        self._spec = evaluator.spec
        self._space = space
        self._pinned = space.pinned.get(QUANTIZE)
        self._rankings: dict[str, Ranking] = {}
        self._notes: list[str] = []
        self._hopeless: set[str] = set()
        self._likeliest: str | None = None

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
        modes = [str(self._pinned)] if self._pinned else list(_FOR_TIME)
        exact = exact_values(self._space)
        forms = [exact | {QUANTIZE: m} | _FOR_TIME[_SAME_KERNELS.get(m, m)] for m in modes]
        feed = FeedFile.write(self._builds.feeds.typical, self._processes.scratch / "timed.npz")
        recipes, seconds = tuple(map(self._recipe, forms)), self._left(_TIMING_SHARE)
        file, limit = self._builds.model.file, self._processes.clock.timeout + seconds
        with self._processes.timing_lock.take():
            savings = self._processes.builder.run(
                limit, time_nodes, file, recipes, feed, self._spec.threads, seconds
            )
        shares = [
            sum(max(each, 0) for each in saved.values()) / savings.run_seconds
            for saved in savings.saved
        ]
        for mode, share, untimed in zip(modes, shares, savings.untimed, strict=True):
            if share < _WORTHWHILE and not untimed and not self._pinned:
                self._hopeless.add(mode)
        if self._hopeless:
            losers = ", ".join(mode for mode in modes if mode in self._hopeless)
            self._notes.append(f"Timed node by node, these cannot be faster here: {losers}.")
        hopeful = [i for i, share in enumerate(shares) if share >= _WORTHWHILE or self._pinned]
        # Nodes in subgraphs cannot be timed alone, so there the first mode is ranked anyway.
        hopeful = hopeful or [i for i, untimed in enumerate(savings.untimed) if untimed][:1]
        # Fixed ranges cost far more accuracy, so they go first only where they save much more.
        hopeful.sort(key=lambda i: -shares[i] / (1.5 if modes[i].startswith("static") else 1))
        self._likeliest = modes[hopeful[0]] if hopeful else None
        for index in hopeful:
            if modes[index] not in self._rankings:
                self._rank(forms[index], savings.saved[index])
                ranking = self._rankings[modes[index]]
                # Another mode is worth its ranking only if this one had to give up a lot.
                if ranking.gain(ranking.seed) > max(shares) * savings.run_seconds / 2:
                    return

    def _rank(self, values: Values, saved: dict[str, float] | None) -> None:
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
        )
        if ranked.groups and ranked.needed >= len(ranked.groups):
            self._notes.append(f"As {values[QUANTIZE]}, no group of nodes fits the limit.")
        # A mode that the user asked for is used even where it does not pay.
        useless = 0 if self._pinned else sum(group.gain <= 0 for group in ranked.groups)
        self._rankings[str(values[QUANTIZE])] = Ranking(
            knobs=self._space.adopted(values),
            by_size=saved is None,
            groups=ranked.groups,
            seed=max(ranked.needed, useless),
            feeds=ranked.feeds,
            seconds=round(time.monotonic() - start, 1),
        )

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
        first = self._likeliest or knobs[QUANTIZE].first
        fitted = {"values": tuple(modes), "first": first if first in modes else None}
        knobs[QUANTIZE] = knobs[QUANTIZE].model_copy(update=fitted)
        if KEEP_FLOAT in knobs:
            knobs[KEEP_FLOAT] = knobs[KEEP_FLOAT].model_copy(update={"values": (*range(longest),)})
        for name, knob in list(knobs.items()):
            alive = any(mode != OFF and knob.active({QUANTIZE: mode}) for mode in modes)
            if knob.transform == QUANTIZE and not alive:
                findings[name] = Finding(False, "no mode that uses it is faster on this processor")
                del knobs[name]
        return replace(
            space,
            knobs=tuple(knobs.values()),
            findings=findings,
            rankings=self._rankings,
            precision_notes=tuple(self._notes),
        )


def quantizes(space: Space) -> bool:
    """Tell whether any recipe of a space is quantized."""
    return any(k.name == QUANTIZE for k in space.knobs) and space.pinned.get(QUANTIZE) != OFF
