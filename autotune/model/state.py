"""State that feeds back: outputs that the caller passes in again on the next call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.errors import InputError, unknown_name
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feeds

_SIDES = {"in", "input", "inp", "out", "output"}
_TIMES = {"past", "present", "prev", "previous", "next", "new", "old", "updated", "initial"}
_TIMES |= {"init", "final", "last", "current", "cur"}
_STATEFUL = re.compile(r"[hcr]|(state|hidden|cell|cache|memory|mem|buffer|buf|kv|history|rec)s?")
# The values between a transformer's layers.
_ACTIVATIONS = re.compile(r"hidden_states|last_hidden_state")
# A state is about as large on its way out as on its way in.
_ALIKE = 5


@dataclass(frozen=True)
class Feedback:
    """An output that becomes an input. A `guessed` one has only its shape as evidence."""

    output: str
    input: str
    guessed: bool = False

    def __str__(self) -> str:
        return f"{self.output}={self.input}"


def named_state(given: Mapping[str, object], model: ModelFacts) -> dict[str, str]:
    """Check `--state` against a model. An empty input says that an output does not feed back."""
    outputs, inputs = ({port.name: port for port in side} for side in (model.outputs, model.inputs))
    named = {output: str(name) for output, name in given.items()}
    for output, name in named.items():
        if output not in outputs:
            if output in inputs and name in outputs:
                raise InputError(f"--state takes the output first: write {name}={output}.")
            raise unknown_name("output in --state", output, outputs)
        if name and name not in inputs:
            raise unknown_name("input in --state", name, inputs)
        if name and [*named.values()].count(name) > 1:
            raise InputError(f"--state gives several outputs to the input '{name}'. Keep one.")
        if name and outputs[output].dtype != inputs[name].dtype:
            raise InputError(f"--state {output}={name}: {outputs[output]} is no {inputs[name]}.")
    return named


def find_state(
    model: ModelFacts, feeds: Feeds, outputs: Sequence[Arrays], named: Mapping[str, str]
) -> tuple[Feedback, ...]:
    """Add to the `named` pairs those that show, given the `outputs` of the search feeds."""
    ports = {port.name: port for port in model.inputs}
    found = [Feedback(output, name) for output, name in named.items() if name]
    for pair in found:
        if not any(_fits(own.get(pair.output), ports[pair.input]) for own in outputs):
            raise InputError(f"--state {pair}: that output's shape is never {ports[pair.input]}.")
    possible = [
        (output.name, port.name)
        for output in reversed(model.outputs)
        for port in reversed(model.inputs)
        if output.name not in named and output.name != port.name
        if any(_fits(own.get(output.name), port) for own in outputs)
    ]
    for pair in _evidence(possible, model, feeds, outputs):
        if all(pair.output != other.output and pair.input != other.input for other in found):
            found.append(pair)
    return tuple(sorted(found, key=lambda pair: [*ports].index(pair.input)))


def _evidence(
    possible: Sequence[tuple[str, str]], model: ModelFacts, feeds: Feeds, outputs: Sequence[Arrays]
) -> Iterator[Feedback]:
    """Yield pairs, the surest first: by their names, by recorded values, then by their shapes."""
    by_name = [(y, x) for y, x in possible if _stem(y) == _stem(x) and _is_stateful(y, x)]
    yield from (Feedback(y, x) for y, x in by_name)
    if len(model.inputs) < 2:
        return
    taken = {name for pair in by_name for name in pair}
    own = list(zip(feeds.search, outputs, strict=True))
    alike = [
        (y, x)
        for y, x in possible
        if taken.isdisjoint((y, x)) and outputs[0].get(y, np.array(0)).dtype.kind == "f"
        if all(y in ys and ys[y].shape == feed.shapes[x] for feed, ys in own)
    ]
    for feed in feeds.weights if alike else ():
        earlier = [ys for other, ys in own if other is not feed]
        yield from (Feedback(y, x) for y, x in alike if _follows(feed.arrays[x], y, earlier))
    for y, x in sorted(alike, key=lambda pair: _stem(pair[0]) != _stem(pair[1])):
        # A model's first input and output are its data, unless their names say otherwise.
        later_output = y != model.outputs[0].name
        named = _is_stateful(x) and (later_output or len(model.outputs) == 1)
        before, after = max(_rms(f.arrays[x]) for f, _ in own), max(_rms(ys[y]) for _, ys in own)
        similar = not before or before / _ALIKE < after < before * _ALIKE
        if similar and (named or (later_output and x != model.inputs[0].name)):
            yield Feedback(y, x, guessed=True)


def _words(name: str) -> list[str]:
    name = re.sub(r"(?i)past_key_values", "past", name)
    name = re.sub(r"(?i)^(h|c|state|hidden|cell)_?[0nxt]$", r"\1", name)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]


def _stem(name: str) -> list[str]:
    """Drop the words that tell a state's two ends apart; `r1i` and `r1o` end in such a letter."""
    return [word for word in _words(name) if word not in _SIDES | _TIMES | {"i", "o"}]


def _is_stateful(*names: str) -> bool:
    """Tell whether names suggest state."""
    words = [word for name in names if not _ACTIVATIONS.search(name) for word in _words(name)]
    return any(word in _TIMES or _STATEFUL.fullmatch(word) for word in words)


def _fits(array: np.ndarray | None, port: Port) -> bool:
    return array is not None and array.dtype.name == port.dtype and port.takes(array.shape)


def _follows(value: np.ndarray, output: str, earlier: Sequence[Arrays]) -> bool:
    """Tell whether an input holds what an output gave on another feed."""
    size = _rms(value)
    known = (ys[output] for ys in earlier if ys[output].shape == value.shape)
    return value.size > 1 and any(_rms(each - value) < 1e-4 * size for each in known)


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1)))
