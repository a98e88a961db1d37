"""A build's stages: normalize, freeze, fuse, rewrite, lower, kernels, quantize, native."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.model.load import load
from autotune.native.settings import NATIVE
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph import kept
from autotune.transforms.graph.normalize import normalize
from autotune.transforms.kernels.cases import case_of
from autotune.transforms.kernels.layout import optimize_layout
from autotune.transforms.kernels.registry import KERNELS, declined
from autotune.transforms.native.centering import set_centering
from autotune.transforms.native.stage import Native, join, native, set_schedules, structure
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.stage import quantize
from autotune.transforms.quantization.tied import read_tied_weights
from autotune.transforms.registry import QUANTIZE, STAGED, TRANSFORMS

Outcomes = dict[str, Outcome]
# For each node name: the kernel, its variant, and the input shape that they were chosen for.
Choices = Mapping[str, tuple[str, str, tuple[int, ...]]]

# Not a transform: its settings name the nodes up to which the graph stays as it is.
KEEP = "keep_up_to"
# Cached graphs share their unchanged weights, so each costs little.
_CACHED_STAGES = 24
# These subtract large, nearly equal sums.
_FLOAT_KERNELS = ("toom_cook", "strassen")


class Pipeline:
    """Builds candidates of one model, and remembers the graph after each transform."""

    def __init__(self, path: Path) -> None:
        start, self._path = time.monotonic(), path
        self._normalized = load(path)
        normalize(self._normalized)
        self._load_seconds = time.monotonic() - start
        self._seconds: dict[str, float] = {}
        self._stages: OrderedDict[str, tuple[ir.Model, Outcomes]] = OrderedDict()
        self._native: tuple[str, ir.Model, Outcomes] | None = None

    def build(
        self,
        transforms: Mapping[str, Settings],
        choices: Choices,
        float_nodes: Mapping[str, str] | None = None,
        ranges: Ranges | None = None,
    ) -> tuple[ir.Model, Outcomes]:
        """Return a new model, and what each transform and kernel did to it."""
        build = (
            self._rescheduled
            if NATIVE in transforms and QUANTIZE not in transforms
            else self._build
        )
        model, outcomes = build(transforms, choices, float_nodes, ranges)
        if isinstance(found := outcomes.get(NATIVE), Native):
            if ranges:
                set_centering(model, found.layers, ranges.centering)
            outcomes[NATIVE] = join(model, found, transforms[NATIVE])
        return model, outcomes

    def _rescheduled(
        self,
        transforms: Mapping[str, Settings],
        choices: Choices,
        float_nodes: Mapping[str, str] | None,
        ranges: Ranges | None,
    ) -> tuple[ir.Model, Outcomes]:
        """Reuse the last native model, since tuning builds many that differ only in schedules."""
        key = repr([{**transforms, NATIVE: structure(transforms[NATIVE])}, choices])
        if self._native is None or self._native[0] != key:
            self.staged(transforms)
            start, built = time.monotonic(), self._build(transforms, choices, float_nodes, ranges)
            self._native = key, *built
            self._seconds[NATIVE] = time.monotonic() - start
        model, outcomes = self._native[1].clone(), dict(self._native[2])
        if isinstance(found := outcomes[NATIVE], Native):
            set_schedules(model, found, transforms[NATIVE])
        return model, outcomes

    def _build(
        self,
        transforms: Mapping[str, Settings],
        choices: Choices,
        float_nodes: Mapping[str, str] | None,
        ranges: Ranges | None,
    ) -> tuple[ir.Model, Outcomes]:
        model, outcomes, in_float = self.in_float(transforms, choices, float_nodes or {})
        if QUANTIZE in transforms:
            outcomes[QUANTIZE] = quantize(model, transforms[QUANTIZE], in_float, ranges)
        unchanged: set[str] = set()
        if KEEP in transforms:
            first = kept.ancestors(n for n in self._normalized.graph if n.name in transforms[KEEP])
            normalize(original := load(self._path), infers=False)
            unchanged = {str(y.name) for node in first for y in node.outputs}
            kept.restore(model, original, unchanged)
        if NATIVE in transforms:
            last = (n for n in model.graph if any(y.name in unchanged for y in n.outputs))
            outcomes[NATIVE] = native(model, transforms[NATIVE], kept.ancestors(last))
        return model, outcomes

    def in_float(
        self, transforms: Mapping[str, Settings], choices: Choices, float_nodes: Mapping[str, str]
    ) -> tuple[ir.Model, Outcomes, dict[str, str]]:
        """Build up to quantization, and give the reason for each node that must stay in float."""
        if unknown := transforms.keys() - TRANSFORMS.keys() - {KEEP}:
            raise ValueError(f"there is no transform named {min(unknown)}")
        staged, outcomes = self.staged(transforms)
        model = staged.clone()
        outcomes = outcomes | replace_sites(model, choices)
        if Scheme.of(transforms.get(QUANTIZE, {})).tied:
            read_tied_weights(model)
        reasons = {
            site: f"the {kernel} kernel would amplify its rounding"
            for kernel in _FLOAT_KERNELS
            for site in outcomes.get(kernel, Outcome()).sites
        }
        reasons = _inherited(model, reasons | dict(float_nodes), self._normalized, staged)
        amplified = dict.fromkeys(kept.reveal(model), "the model amplifies its rounding")
        return model, outcomes, reasons | amplified

    def staged_seconds(self, transforms: Mapping[str, Settings]) -> float:
        """Give what loading and the stages of these transforms took, when they were not cached."""
        self.staged(transforms)
        return self._load_seconds + sum(self._seconds.get(name, 0) for name in transforms)

    def staged(self, transforms: Mapping[str, Settings]) -> tuple[ir.Model, Outcomes]:
        """Give the graph before kernels and quantization. It is cached, so do not change it."""
        model, history = self._normalized, ""
        outcomes: Outcomes = {}
        if KEEP in transforms:
            model, history = model.clone(), f"{KEEP}{sorted(transforms[KEEP])}"
            kept.hide(model, transforms[KEEP])
        for name, transform in STAGED.items():
            if name not in transforms:
                continue
            settings = {} if name == NATIVE else transforms[name]
            key = f"{history}/{name}{sorted(settings.items())}"
            if key not in self._stages:
                start, changed = time.monotonic(), model.clone()
                outcome = transform(changed, settings)
                self._seconds[name] = time.monotonic() - start
                self._stages[key] = changed if outcome.sites else model, {name: outcome}
            self._stages.move_to_end(key)
            model, step = self._stages[key]
            outcomes = outcomes | step
            history = key if step[name].sites else history
        while len(self._stages) > _CACHED_STAGES:
            self._stages.popitem(last=False)
        return model, outcomes


def _inherited(model: ir.Model, reasons: Mapping[str, str], *earlier: ir.Model) -> dict[str, str]:
    """Pass each reason on to the nodes that replaced its node.

    A rewrite names them after its output. A fusion does not, but reads what the node read.
    """
    before = [n for each in earlier for n in each.graph.all_nodes() if n.name in reasons]
    names = {node.name for node in earlier[0].graph.all_nodes()}
    now = {str(node.name): node for node in model.graph.all_nodes()}
    new = {name: node for name, node in now.items() if name not in names}
    inherited: dict[str, str] = {}
    for old in before:
        own = [name for name in new if name.startswith(f"{old.outputs[0].name}/")]
        if not own and old.name not in now:
            read = {x.name for x in old.inputs if x is not None and not x.is_initializer()}
            own = [name for name, n in new.items() if any(x and x.name in read for x in n.inputs)]
        inherited |= dict.fromkeys(own, reasons[str(old.name)])
    return inherited | dict(reasons)


def replace_sites(model: ir.Model, choices: Choices) -> Outcomes:
    """Replace the chosen nodes, skipping any that an earlier stage removed or changed."""
    replaced: dict[str, list[str]] = {kernel: [] for kernel, _, _ in choices.values()}
    for node in [node for node in model.graph.all_nodes() if node.name in choices]:
        site = str(node.name)
        name, variant, shape = choices[site]
        kernel, case = KERNELS[name], case_of(node, shape)
        if case and not declined(name, model, node, case):
            kernel.replace(node, variant)
            replaced[name].append(site)
    if any(replaced.values()):
        optimize_layout(model)
    gone = "an earlier transform removed or changed its nodes"
    return {name: Outcome(tuple(sites), "" if sites else gone) for name, sites in replaced.items()}
