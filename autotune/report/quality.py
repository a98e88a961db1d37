"""What a report may claim about the champion's quality."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autotune.builder.cache import Candidate
from autotune.evaluate.records import REVISION, Conditions, FinalCheck, Findings
from autotune.objective.errors import Errors
from autotune.report.schema import Agreement, Loss, Quality, TaskScore
from autotune.space.caveats import caveats as remaining_assumptions

LOSSY_HELD_OUT = 16
_ROUNDING = 1e-3


def quality(
    conditions: Conditions,
    champion: Candidate | None,
    searched: Errors | None,
    check: FinalCheck | None,
    reused: int = 0,
) -> Quality:
    """Combine the champion's errors on the search feeds with those of its final check.

    `reused` counts the earlier looks at the held-out feeds, if they were too many.
    """
    # A target's own rounding varies between feeds as that of a lossy recipe does.
    rounds = conditions.offloads and bool(searched and searched.error > _ROUNDING)
    lossy, findings = (
        bool(champion and champion.recipe.lossy) or rounds,
        check.findings if check else Findings(),
    )
    parts = [searched, *((check.held_out, check.other_sizes) if check else ())]
    errors = [part for part in parts if part]
    caveats = _caveats(conditions, check, lossy=lossy)
    if lossy and reused:
        caveats += (f"the held-out feeds had been used {reused} times before",)
    score = None
    if (baseline := conditions.score) is not None:
        own = searched.score if searched else None
        score = TaskScore(baseline=baseline, champion=baseline if own is None else own)
    changed = bool(champion and champion.file.sha256 != conditions.model.file.sha256)
    assumptions = (
        *(remaining_assumptions(champion.recipe, champion.built.changes) if champion else ()),
        *findings.caveats,
        *(_masked(name) for name in conditions.masked_outputs if changed),
        *(long_tail(check.held_out, conditions.limits.error) if check else ()),
    )
    return Quality(
        status="provisional" if caveats else "verified",
        caveats=caveats + assumptions,
        limit=conditions.limits.error,
        error=max(
            (each.error for each in errors if each.error_at or not conditions.limits.losses),
            default=None,
        ),
        losses=tuple(
            Loss(measure=label, loss=max(e.losses.get(label, 0) for e in errors), limit=limit)
            for label, limit in conditions.limits.losses.items()
            if errors
        ),
        ignored=conditions.ignored_outputs,
        score=score,
        search_feeds=searched.feeds if searched else 0,
        held_out_feeds=check.held_out.feeds if check else 0,
        other_shapes=check.shapes if check else (),
        assumptions=assumptions,
        unchecked=tuple(
            _unchecked(conditions, findings, resized=lossy and bool(check and check.shapes))
        ),
        agreement=_agreement([searched, check.held_out if check else None]),
        stress=check.stress if check else {},
        state=check.state if check else None,
        sequence_steps=check.sequence_steps if check else 0,
        reference="default" if conditions.optimized_reference else "unoptimized",
    )


def long_tail(errors: Errors, limit: float) -> Iterator[str]:
    """Warn where the tail is estimated within the limit, but from too few feeds to be sure."""
    if errors.reach <= limit < errors.far_reach:
        yield (
            f"The error varies much between inputs, and a rare one may exceed the limit: "
            f"{errors.feeds} held-out feeds put the tail at {errors.reach:.2g}. "
            "`autotune validate` checks it on more feeds."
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


def _masked(output: str) -> str:
    return (
        f"The padded positions of '{output}' are not compared, and may hold other values than the "
        "original's: leave them out when you pool or read it."
    )


def _unchecked(conditions: Conditions, findings: Findings, *, resized: bool) -> Iterator[str]:
    yield from findings.unchecked
    if resized:
        yield "real inputs larger than the feeds, which can round worse than resized feeds do"
    yield from (f"the output '{name}'" for name in conditions.ignored_outputs)
    if conditions.model.operators.keys() & {"If", "Loop"}:
        yield "branches that no feed takes"
    if conditions.score is None:
        yield "accuracy on your task, which needs --evaluator"
    yield "speed on other processors and thread counts"


def _caveats(conditions: Conditions, check: FinalCheck | None, *, lossy: bool) -> tuple[str, ...]:
    caveats = ["the feeds are made up"] * conditions.made_up_feeds
    if random := conditions.random_outputs:
        caveats.append(f"random outputs could not be checked: {', '.join(random)}")
    if conditions.baseline.errors and not conditions.baseline.errors.values:
        caveats.append("the search feeds gave no finite values to compare")
    if not conditions.held_out_feeds:
        caveats.append("no feed was held out")
    elif check is None:
        caveats.append("it was not checked on the held-out feeds")
    elif not check.held_out.values:
        caveats.append("the held-out feeds gave no values to compare")
    elif lossy and check.held_out.feeds < LOSSY_HELD_OUT:
        caveats.append(f"a lossy recipe needs {LOSSY_HELD_OUT} held-out feeds")
    if check and check.revision < REVISION:
        caveats.append("an earlier release checked and timed it; resume to do that again")
    caveats += check.findings.doubts if check else ()
    if check and (breach := check.violation(conditions.limits)):
        caveats.append(f"the default session itself breaks the limit: {breach}")
    return tuple(caveats)
