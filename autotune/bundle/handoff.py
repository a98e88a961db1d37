"""promotion_handoff.json: written last, to say what was verified and what was not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.bundle.contents import BUNDLE, HANDOFF, json_bytes
from autotune.bundle.manifest import MANIFEST
from autotune.disk import write_whole
from autotune.model.facts import file_hash
from autotune.report.schema import Report
from autotune.report.wording import count


def write_handoff(folder: Path, report: Report, gates: Mapping[str, str | None]) -> None:
    """Describe the bundle in a folder, which has been validated. An open gate has no hash."""
    claims = list(_claims(report))
    handoff = {
        "version": 1,
        "verdict": report.verdict,
        "summary": report.summary,
        "bundle": BUNDLE,
        "manifest_sha256": file_hash(folder / BUNDLE / MANIFEST),
        "champion_sha256": report.champion_sha256,
        "gates": dict(gates),
        "verified": [text for holds, text in claims if holds],
        "not_verified": [text for holds, text in claims if not holds],
        "holds": report.holds,
    }
    write_whole(folder / HANDOFF, json_bytes(handoff))


def _claims(report: Report) -> Iterator[tuple[bool, str]]:
    quality, placement = report.quality, report.placement
    seen = count(quality.search_feeds, "search feed")
    if quality.status == "verified":
        seen += f" and {count(quality.held_out_feeds, 'held-out feed')}"
    if quality.error is not None:
        which = "outputs that the study's limit judges" if quality.losses else "outputs"
        yield True, f"The {which} are within {quality.limit:.3g} of the reference on {seen}."
    for loss in quality.losses:
        yield True, f"The {loss.measure} is within {loss.limit:.3g} on {seen}."
    yield from ((False, f"Quality on new inputs: {caveat}.") for caveat in quality.doubts)
    yield from ((False, assumption) for assumption in quality.assumptions)
    yield from ((False, f"The output '{name}' was not judged.") for name in quality.ignored)
    if quality.other_shapes:
        yield True, f"It ran at {count(len(quality.other_shapes), 'other size')}."
    if state := quality.state:
        yield quality.status == "verified", f"A run of {state.steps} steps on its own state."
    if score := quality.score:
        yield True, f"The evaluator gave {score.champion:.4g}, and {score.baseline:.4g} before."
    else:
        yield False, "Accuracy on your task: no evaluator was given."
    if report.verdict == "improved" and (confirmation := report.confirmation):
        pairs = f"{confirmation.process_pairs} fresh pairs of processes"
        yield True, f"A gain in {report.objective.name} of {confirmation.gain}, over {pairs}."
    else:
        yield False, f"Any gain in {report.objective.name} over the baseline."
    if report.baseline_placement and placement.device_seconds is not None:
        yield True, f"Placement: {placement}."
    if placement.emulator:
        yield False, f"Anything on real hardware: it ran on {placement.emulator}."
    yield True, "The recipe rebuilt the same bytes in a fresh folder, and the bundle's model ran."
    yield True, "Every file of the bundle matched its manifest."
    yield False, f"Speed on any machine but {report.processor}."
    yield False, "Who made this bundle: hashes show changes, but are no signature."
