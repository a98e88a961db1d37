"""Every exact transform and kernel, on random models and on inputs unlike the feeds.

AUTOTUNE_TEST_SEEDS sets the number of models.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

from autotune.native.settings import NATIVE
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels.cases import OPERATORS, case_of
from autotune.transforms.kernels.registry import KERNELS
from autotune.transforms.operators import registry as operators
from autotune.transforms.pipeline import Pipeline
from autotune.transforms.registry import LOWER, PADDING, REWRITE, STAGED
from tests.transforms.compositions import WIDTH, composition
from tests.transforms.graph_checks import serialized

SEEDS = range(int(os.environ.get("AUTOTUNE_TEST_SEEDS", "12")))
BATCH, LENGTH = 3, 5
# The padding rewrites need masks to be named, and have tests of their own.
EXACT: dict[str, dict[str, Any]] = {
    name: {} for name in STAGED if name not in (*PADDING, NATIVE)
} | {
    "freeze_shapes": {"ids": [BATCH, 8]},
    "transformer": dict.fromkeys(("attention", "embedding", "skip_layer_norm", "gelu"), True),
    "split_operators": {"operators": ["*"]},
}

Feed = dict[str, Any]


def feeds(rng: np.random.Generator) -> Iterator[tuple[str, Feed]]:
    def draw(n: int = BATCH, m: int = LENGTH, **shapes: tuple[int, int]) -> Feed:
        rows = dict.fromkeys(("data", "other", "mask"), (n, m)) | shapes
        feed = {k: rng.standard_normal((*rows[k], WIDTH), np.float32) for k in ("data", "other")}
        mask = rng.integers(0, 2, rows["mask"])
        mask[:, :1] = 1
        return feed | {"mask": mask, "ids": rng.integers(0, 1000, (n, 8))}

    usual = draw()
    yield "usual", usual
    for n, m in (
        (1, LENGTH),
        (0, LENGTH),
        (14, LENGTH),
        (BATCH, 1),
        (BATCH, 2),
        (BATCH, 0),
        (BATCH, 38),
    ):
        yield f"{n}x{m}", draw(n, m)
    for name in ("data", "other", "mask"):
        for shape in ((1, LENGTH), (BATCH, 1)):
            yield f"{name} alone {shape}", draw(**{name: shape})
    yield "offset", usual | {"data": usual["data"] + np.float32(1000)}
    for value in (np.nan, np.inf, 1e20):
        spoiled = usual["data"].copy()
        spoiled[0] = value
        yield f"mate {value}", usual | {"data": spoiled}


def session(data: bytes, optimize: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(data, options)


@dataclass
class Expected:
    """The original's outputs on a feed, which of their elements count, and the error allowed."""

    label: str
    feed: Feed
    outputs: list[Any]
    counted: list[Any]
    allowed: list[float]

    def mismatch(self, candidate: onnxruntime.InferenceSession) -> str:
        try:
            results = candidate.run(None, self.feed)
        except Exception as error:  # noqa: BLE001 - the runtime's errors share no base class
            return f"{self.label}: {error}"
        for got, want, counted, allowed in zip(
            results, self.outputs, self.counted, self.allowed, strict=True
        ):
            if got.shape != want.shape:
                return f"{self.label}: shape {got.shape}, not {want.shape}"
            differs = counted & (got != want)
            if not (error := np.linalg.norm(got[differs] - want[differs])) <= allowed:
                return f"{self.label}: error {error}, above {allowed}"
        return ""


def expectations(original: bytes, seed: int) -> list[Expected]:
    reference, rng, found = session(original, False), np.random.default_rng(seed), []
    for label, feed in feeds(rng):
        try:
            outputs = reference.run(None, feed)
        except Exception:  # noqa: BLE001 - nothing is promised where the original fails
            continue
        counted = [~np.isnan(y) for y in outputs]
        if label.startswith("mate"):
            if not found or found[0].label != "usual":
                continue
            for mask, y, clean in zip(counted, outputs, found[0].outputs, strict=True):
                mask &= y == clean
                mask[:1] = False
        # No candidate can be nearer to the original than the original is to itself.
        noise = [0.0] * len(outputs)
        for _ in range(3):
            moved = feed["data"] * (1 + 2e-7 * rng.standard_normal(feed["data"].shape))
            again = reference.run(None, feed | {"data": moved.astype(np.float32)})
            for i, (y, z, mask) in enumerate(zip(outputs, again, counted, strict=True)):
                differs = mask & (y != z)
                noise[i] = max(noise[i], np.linalg.norm(y[differs] - z[differs]))
        norms = [
            np.linalg.norm(y[m & np.isfinite(y)]) for y, m in zip(outputs, counted, strict=True)
        ]
        allowed = [3e-4 * norm + 50 * own + 1e-5 for norm, own in zip(norms, noise, strict=True)]
        found.append(Expected(label, feed, outputs, counted, allowed))
    return found


def kernel_choices(pipeline: Pipeline, rng: np.random.Generator) -> dict[str, dict[str, Any]]:
    """For each kernel, choose a variant for every node that it may take."""
    choices: dict[str, dict[str, Any]] = {name: {} for name in KERNELS}
    for node in pipeline.build({}, {})[0].graph:
        known = sizes(node.inputs[0]) if node.op_type in OPERATORS else None
        shape = tuple(size if isinstance(size, int) else LENGTH for size in known or ())
        for name, kernel in KERNELS.items():
            if shape and (case := case_of(node, shape)) and not kernel.decline(case):
                choices[name][node.name] = name, str(rng.choice(kernel.variants(case))), shape
    return choices


def faults(seed: int, path: Path, fired: Counter[str]) -> Iterator[str]:
    original, rng = composition(seed), np.random.default_rng(seed)
    onnx.save(original, path)
    pipeline, expected = Pipeline(path), expectations(original.SerializeToString(), seed)
    fired.update(each.label for each in expected)
    # The runtime's optimizers believe axis names, so they are held only to what they do today.
    optimized: list[Expected] = []
    with suppress(RuntimeError):
        baseline = session(original.SerializeToString(), True)
        optimized = [each for each in expected if not each.mismatch(baseline)]
    kernels = kernel_choices(pipeline, rng)
    mixed = {site: c for name in rng.permutation([*kernels]) for site, c in kernels[name].items()}
    some = {name: own for name, own in EXACT.items() if rng.random() < 0.6}
    recipes = [({}, {}), (EXACT, mixed), (some, mixed)]
    recipes += [({name: own}, {}) for name, own in EXACT.items()]
    recipes += [({}, choices) for choices in kernels.values() if choices]
    for index, (transforms, choices) in enumerate(recipes):
        model, outcomes = pipeline.build(transforms, choices)
        changed = [name for name, outcome in outcomes.items() if outcome.sites]
        if index and not changed:
            continue
        fired.update(changed if index > 2 else [])
        optimize = bool(optimized and (seed + index) % 2)
        candidate = session(serialized(model), optimize)
        if optimize and optimized[0].mismatch(candidate):
            # A fault of the runtime's optimizers that shows on every feed never reaches a champion.
            optimize, candidate = False, session(serialized(model), False)
        for each in optimized if optimize else expected:
            if is_promised(each, changed) and (problem := each.mismatch(candidate)):
                yield f"seed {seed}, {changed}, optimized {optimize}, {problem}"


def is_promised(each: Expected, changed: list[str]) -> bool:
    """Leave out what a caveat names."""
    if "freeze_shapes" in changed and len(each.feed["ids"]) != BATCH:
        return False
    return "transformer" not in changed or len(each.feed["mask"]) <= max(
        len(each.feed[name]) for name in ("data", "other")
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_exact_transforms_are_right_wherever_the_original_is(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    # These models are small, and slow operators are otherwise rewritten only on large tensors.
    monkeypatch.setattr("autotune.transforms.operators.rule.LARGE", 2)
    fired: Counter[str] = Counter()
    found = [fault for seed in SEEDS for fault in faults(seed, tmp_path / "model.onnx", fired)]
    assert not found, "\n".join(found)
    labels = [label for label, _ in feeds(np.random.default_rng(0))]
    # Slow operators, quantized layers and the blocks of transformers have models of their own.
    general = ("freeze_shapes", "freeze_weights", "onnxscript", "transformer", *REWRITE, *LOWER)
    apart = {*operators.TRANSFORMS, "feed_forward_convs"}
    wanted = [name for name in (*general, *KERNELS, *labels) if name not in apart]
    assert [name for name in wanted if not fired[name]] == []
