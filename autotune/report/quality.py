"""What a report may claim about the champion's quality."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import Bench
from autotune.evaluate.records import REVISION, FinalCheck, Findings
from autotune.objective.errors import Errors
from autotune.report.schema import Agreement, Loss, Quality, TaskScore
from autotune.space.caveats import caveats as remaining_assumptions

LOSSY_HELD_OUT = 16
_ROUNDING = 1e-3


def quality(
    bench: Bench,
    champion: Candidate,
    searched: Errors | None,
    vetting: FinalCheck | None,
    reused: int = 0,
) -> Quality:
    """Combine the champion's errors on the search feeds with those of its vetting.

    `reused` counts the earlier looks at the held-out feeds, if they were too many.
    """
    # A target's own rounding varies between feeds as that of a lossy recipe does.
    rounds = bench.processes.target.offloads and bool(searched and searched.error > _ROUNDING)
    lossy, findings = champion.recipe.lossy or rounds, vetting.findings if vetting else Findings()
    parts = [searched, *((vetting.held_out, vetting.other_sizes) if vetting else ())]
    errors = [part for part in parts if part]
    caveats = _caveats(bench, vetting, lossy=lossy)
    if lossy and reused:
        caveats += (f"the held-out feeds had been used {reused} times before",)
    score = None
    if bench.scorer:
        own = searched.score if searched else None
        baseline = bench.scorer.baseline
        score = TaskScore(baseline=baseline, champion=baseline if own is None else own)
    assumptions = (
        *remaining_assumptions(champion.recipe, champion.built.changes),
        *findings.caveats,
    )
    return Quality(
        status="provisional" if caveats else "verified",
        caveats=caveats + assumptions,
        limit=bench.limits.error,
        error=max(
            (each.error for each in errors if each.error_at or not each.losses), default=None
        ),
        losses=tuple(
            Loss(measure=label, loss=max(e.losses.get(label, 0) for e in errors), limit=limit)
            for label, limit in bench.limits.losses.items()
            if errors
        ),
        ignored=tuple(sorted(bench.checker.rules.ignored)),
        score=score,
        search_feeds=searched.feeds if searched else 0,
        held_out_feeds=vetting.held_out.feeds if vetting else 0,
        other_shapes=vetting.shapes if vetting else (),
        assumptions=assumptions,
        unchecked=tuple(_unchecked(bench, findings)),
        agreement=_agreement([searched, vetting.held_out if vetting else None]),
        stress=vetting.stress if vetting else {},
        state=vetting.state if vetting else None,
        reference="default" if bench.checker.reference.optimized else "unoptimized",
    )


def _agreement(parts: Sequence[Errors | None]) -> tuple[Agreement, ...]:
    counts = [part.labels for part in parts if part]
    return tuple(
        Agreement(
            output=name,
            same=sum(each[name][0] for each in counts if name in each),
            total=sum(each[name][1] for each in counts if name in each),
        )
        for name in dict.fromkeys(name for each in counts for name in each)
    )


def _unchecked(bench: Bench, findings: Findings) -> Iterator[str]:
    yield from findings.unchecked
    yield from (f"the output '{name}'" for name in sorted(bench.checker.rules.ignored))
    if bench.model.operators.keys() & {"If", "Loop"}:
        yield "branches that no feed takes"
    if not bench.scorer:
        yield "accuracy on your task, which needs --evaluator"
    yield "speed on other processors and thread counts"


def _caveats(bench: Bench, vetting: FinalCheck | None, *, lossy: bool) -> tuple[str, ...]:
    caveats = ["the feeds are made up"] * bench.feeds.made_up
    if random := bench.checker.random_outputs:
        caveats.append(f"random outputs could not be checked: {', '.join(random)}")
    if bench.baseline.errors and not bench.baseline.errors.values:
        caveats.append("the search feeds gave no finite values to compare")
    if not bench.feeds.held_out:
        caveats.append("no feed was held out")
    elif vetting is None:
        caveats.append("it was not checked on the held-out feeds")
    elif not vetting.held_out.values:
        caveats.append("the held-out feeds gave no values to compare")
    elif lossy and vetting.held_out.feeds < LOSSY_HELD_OUT:
        caveats.append(f"a lossy recipe needs {LOSSY_HELD_OUT} held-out feeds")
    if vetting and vetting.revision < REVISION:
        caveats.append("an earlier release checked and timed it; resume to do that again")
    caveats += vetting.findings.doubts if vetting else ()
    if vetting and (breach := vetting.breach(bench.limits)):
        caveats.append(f"the default session itself breaks the limit: {breach}")
    return tuple(caveats)
