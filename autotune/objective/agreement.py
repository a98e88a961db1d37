"""Measures over the rows of an output, which are its vectors along the last axis."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_SCORES = re.compile("logit|prob|score|class|label|pred|softmax", re.IGNORECASE)
_OTHER = re.compile("box|embed|hidden|feat|pool|state|vector|len|shape|size|count", re.IGNORECASE)
# Of a row's largest score: what another order of the same float32 sums can move a score by.
_TIE = 5e-7
# A long row has so many nearly equal scores that the rarest such moves occur in it too.
_TIE_IN_LONG_ROWS = 1e-5
# A row is long with more scores than this. Then only the pairs with one of so many best count.
_LEADING = 256


def cosine_loss(reference: Floats, actual: Floats) -> float:
    """Return one minus the cosine of the worst row. Rows of zeros agree only with each other."""
    a, b = _rows(reference), _rows(actual)
    lengths = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    both_zero = ~a.any(axis=1) & ~b.any(axis=1)
    cosines = np.divide(
        (a * b).sum(axis=1), lengths, out=np.array(both_zero, float), where=lengths > 0
    )
    return max(0.0, round(1 - float(cosines.min()), 12))


def top_misses(reference: Floats, actual: Floats, k: int) -> tuple[int, int]:
    """Count the candidate's top `k` that are not among the reference's, and all of them."""
    a, b = _rows(reference), _rows(actual)
    k = min(k, a.shape[1])
    chosen = np.argsort(-b, axis=1, kind="stable")[:, :k]
    # By value, so that a tie in the reference is no miss.
    cutoff = np.partition(a, -k, axis=1)[:, [-k]]
    return int((np.take_along_axis(a, chosen, axis=1) < cutoff).sum()), chosen.size


def swapped_pairs(reference: Floats, actual: Floats) -> tuple[int, int]:
    """Count the pairs within a row that the candidate does not order as the reference, and all.

    Scores that differ only by float32's rounding may come in either order.
    """
    swapped = total = 0
    tie = _TIE_IN_LONG_ROWS if _rows(reference).shape[1] > _LEADING else _TIE
    for due, got in zip(_rows(reference), _rows(actual), strict=True):
        best = np.argsort(-due, kind="stable")
        due, got = due[best], got[best]
        apart = due[:_LEADING, None] - due > tie * np.abs(due).max()
        swapped += int(np.sum(apart & (got[:_LEADING, None] <= got)))
        total += int(apart.sum())
    return swapped, total


def changed_tokens(reference: Floats, actual: Floats) -> tuple[int, int]:
    """Count the sequences whose most likely next token changes, and all of them."""
    last = (..., -1, slice(None)) if reference.ndim > 2 else ...
    return top_misses(reference[last], actual[last], 1)


def same_labels(
    name: str, reference: NDArray[Any], actual: NDArray[Any], fixed_rows: bool
) -> tuple[int, int] | None:
    """Count the labels that agree and all of them, if an output holds labels or class scores."""
    if _OTHER.search(name):
        return None
    if reference.dtype.kind != "f":
        labels = _SCORES.search(name) or reference.dtype.kind == "U" or reference.ndim == 1
        return (int(np.sum(reference == actual)), reference.size) if labels else None
    # Scores lie along the last axis, but a map of them over an image has them second.
    if not (2 <= reference.ndim <= 3 and fixed_rows and reference.shape[-1] > 1):
        return None
    rows = _rows(reference)
    if not (_SCORES.search(name) or (rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=1e-2))):
        return None
    chosen = np.take_along_axis(rows, _rows(actual).argmax(1, keepdims=True), 1)[:, 0]
    return int(np.sum(chosen >= rows.max(1))), len(rows)


def _rows(values: Floats) -> Floats:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)
