"""The report's account of quantization."""

from __future__ import annotations

from autotune.builder.cache import Candidate
from autotune.report.schema import FloatNode, Precision
from autotune.space.precision import OFF, QUANTIZE
from autotune.space.space import Space


def precision(space: Space | None, champion: Candidate | None) -> Precision | None:
    """Say what was quantized and what was not; None if the study never considered it."""
    if space is None:
        return None
    sites = champion.built.changes.get(QUANTIZE, 0) if champion else 0
    if not (sites or space.rankings or space.precision_notes):
        return None
    reasons = champion.built.float_nodes if champion and sites else {}
    seconds = sum(ranking.seconds for ranking in space.rankings.values())
    # A recipe file may state the transform without the knob that it came from.
    settings = champion.recipe.transforms[QUANTIZE] if champion and sites else {"mode": OFF}
    return Precision(
        mode=str(settings.get("mode", "dynamic")),
        quantized_nodes=sites,
        float_nodes=tuple(FloatNode(node=node, reason=why) for node, why in reasons.items()),
        ranking_seconds=round(seconds, 1) if space.rankings else None,
        notes=space.precision_notes,
    )
