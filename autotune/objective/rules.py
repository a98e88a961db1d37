"""How each output is judged by the user's options: `--measure` and `--mask`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError, unknown_name
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed
from autotune.spec import Spec

_EVERY_OUTPUT = "*"
_DEFAULTS = {"error": 0.05, "cosine": 0.999, "top": 0.99, "order": 1.0, "tokens": 1.0}
_RULE = re.compile(
    r"(?P<added>\+)?\s*(?P<kind>error|cosine|order|tokens|top-?(?P<k>[1-9]\d*))"
    r"\s*(?:@\s*(?P<axis>-?\d+))?\s*(?::\s*(?P<level>[\d.e-]+))?"
)
_CACHE = re.compile(r"(present|past)(\b|_)")


@dataclass(frozen=True)
class Rule:
    """A measure of one output, and the loss that it allows: an error, or one minus agreement.

    Its rows lie along `axis`. One that is `added` holds beside the study's limit, not in its place.
    """

    kind: str
    allowed: float
    k: int = 1
    axis: int | None = None
    added: bool = False

    @property
    def counts(self) -> bool:
        """Whether its loss is a share of many rows or pairs."""
        return self.kind in ("top", "order", "tokens")

    def label(self, output: str) -> str:
        """Name the loss, for messages and as a key."""
        names = {
            "error": "error",
            "cosine": "1 - cosine",
            "top": f"top-{self.k} disagreement",
            "order": "share of swapped pairs",
            "tokens": "share of changed tokens",
        }
        return f"{names[self.kind]} of '{output}'"


def replaces_limit(measures: Mapping[str, object]) -> bool:
    """Tell whether any of the user's measures stands in place of the study's limit."""
    rules = (_RULE.fullmatch(str(text).strip().lower()) for text in measures.values())
    return any(rule and not rule["added"] for rule in rules)


@dataclass(frozen=True)
class Rules:
    """The outputs that have a measure of their own, are ignored, or have padded positions."""

    outputs: tuple[Port, ...] = ()
    own: Mapping[str, Rule] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()
    masks: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Spec, model: ModelFacts, random: Collection[str] = ()) -> Rules:
        """Check the user's rules against a model, some of whose outputs may be random."""
        ports = {port.name: port for port in model.outputs}
        own, ignored = {}, set(random)
        for name, text in _for_each(spec.measure, ports).items():
            if text.strip().lower() == "ignore":
                ignored.add(name)
            elif "float" not in ports[name].dtype:
                raise InputError(f"The output '{name}' is {ports[name]}: it can only be ignored.")
            else:
                own[name] = _rule(name, text)
        if any(rule.kind == "tokens" and not rule.added for rule in own.values()):
            # What a decoder's cache is worth shows in the tokens of later steps.
            ignored |= {name for name in ports.keys() - own.keys() if _CACHE.match(name)}
        if spec.measure and ignored >= ports.keys() and not spec.evaluator:
            raise InputError("--measure ignores every output. Keep one, or give --evaluator.")
        masks, inputs = _for_each(spec.mask, ports), [port.name for port in model.inputs]
        for name in set(masks.values()) - set(inputs):
            raise unknown_name("input in --mask", name, inputs)
        return cls(model.outputs, own, frozenset(ignored), masks)

    @property
    def allowed(self) -> dict[str, float]:
        """The loss that each rule allows, by label."""
        return {rule.label(name): rule.allowed for name, rule in self.own.items()}

    @property
    def shares(self) -> set[str]:
        """The labels of the losses that are a share of many rows."""
        return {rule.label(name) for name, rule in self.own.items() if rule.counts}

    def skips(self, name: str) -> bool:
        """Tell whether an array is an ignored output, or an item of one."""
        output = re.sub(r"(\[\d+\])*(\.keys|\.length)?$", "", name)
        return name in self.ignored or output in self.ignored

    def unmarked(self, feed: Feed, outputs: Arrays) -> set[str]:
        """Name the outputs that their mask does not fit, so that their padding is unknown."""
        masks = {name: feed.shapes[mask] for name, mask in self.masks.items() if name in outputs}
        return {name for name, shape in masks.items() if outputs[name].shape[: len(shape)] != shape}

    def unpadded(self, name: str, feed: Feed, array: NDArray[Any]) -> NDArray[Any]:
        """Keep the positions where the output's mask is not zero, as the rows of an array."""
        if name not in self.masks:
            return array
        mask = feed.arrays[self.masks[name]] != 0
        if array.shape[: mask.ndim] != mask.shape:
            raise InputError(
                f"--mask {name}={self.masks[name]}: the output's shape {list(array.shape)} does "
                f"not begin with the mask's {list(mask.shape)}."
            )
        return np.asarray(array[mask])


def _for_each(given: Mapping[str, object], ports: Mapping[str, Port]) -> dict[str, str]:
    for name in given.keys() - ports.keys() - {_EVERY_OUTPUT}:
        raise unknown_name("output", name, ports)
    floats = [name for name, port in ports.items() if "float" in port.dtype]
    every = dict.fromkeys(floats, given[_EVERY_OUTPUT]) if _EVERY_OUTPUT in given else {}
    return {name: str(text) for name, text in (every | dict(given)).items() if name in ports}


def _rule(output: str, text: str) -> Rule:
    if match := _RULE.fullmatch(text.strip().lower()):
        kind, added = "top" if match["k"] else match["kind"], bool(match["added"])
        axis = int(match["axis"]) if match["axis"] else None
        if kind == "error" and (added or axis is not None):
            raise InputError(f"Bad measure '{text}' for '{output}': an error takes no + and no @.")
        with suppress(ValueError):
            if 0 < (level := float(match["level"] or _DEFAULTS[kind])) <= 1:
                allowed = level if kind == "error" else 1 - level
                return Rule(kind, allowed, int(match["k"] or 1), axis, added)
    raise InputError(
        f"Bad measure '{text}' for '{output}'. Write error:0.01, cosine:0.999, top5:0.98, order, "
        "tokens or ignore, with a level above 0 and up to 1, and an axis as in top5@0:0.98."
    )
