"""State that feeds back: outputs that the caller passes in again on the next call."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from autotune.errors import InputError, unknown_name
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed, Feeds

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


@dataclass(frozen=True)
class State:
    """The `pairs` to feed back, and the `untried` ones, which fit as well."""

    pairs: tuple[Feedback, ...]
    untried: tuple[Feedback, ...]

    @property
    def certain(self) -> tuple[Feedback, ...]:
        """The pairs that are no guess."""
        return tuple(pair for pair in self.pairs if not pair.guessed)

    @property
    def runs(self) -> list[tuple[Feedback, ...]]:
        """The pairs of each long run. The certain ones go alone, so that no guess excuses them."""
        return [pairs for pairs in dict.fromkeys((self.certain, self.pairs)) if pairs]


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
) -> State:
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
    own, untried = dict(zip(feeds.search, outputs, strict=True)), []
    for pair in _evidence(possible, feeds, own):
        rivals = [f for f in found if pair.output == f.output or pair.input == f.input]
        settled = len({*named, *(f.output for f in found)})
        if not rivals and (not pair.guessed or _is_likely(pair, model, own, settled)):
            found.append(pair)
        elif all(other.guessed for other in rivals):
            untried.append(pair)
    found.sort(key=lambda pair: [*ports].index(pair.input))
    return State(tuple(found), tuple(reversed(untried)))


def _evidence(
    possible: Sequence[tuple[str, str]], feeds: Feeds, own: Mapping[Feed, Arrays]
) -> Iterator[Feedback]:
    """Yield pairs, the surest first: by their names, by recorded values, then by their shapes."""
    by_name = [(y, x) for y, x in possible if _stem(y) == _stem(x) and _is_stateful(y, x)]
    yield from (Feedback(y, x) for y, x in by_name)
    taken = {name for pair in by_name for name in pair}
    floats = set.intersection(*({y for y in ys if ys[y].dtype.kind == "f"} for ys in own.values()))
    rest = [(y, x) for y, x in possible if taken.isdisjoint((y, x)) and y in floats]
    # This reads every feed, which a model with one input is too unlikely to repay.
    for feed in feeds.weights if len(feeds.typical.shapes) > 1 else ():
        earlier = [ys for other, ys in own.items() if other is not feed]
        yield from (Feedback(y, x) for y, x in rest if _follows(feed, x, [ys[y] for ys in earlier]))
    rest.sort(key=lambda pair: (_stem(pair[0]) != _stem(pair[1]), not _is_stateful(pair[1])))
    for y, x in rest:
        if all(_continues(feed.arrays[x], ys[y]) for feed, ys in own.items()):
            yield Feedback(y, x, guessed=True)


def _is_likely(pair: Feedback, model: ModelFacts, own: Mapping[Feed, Arrays], settled: int) -> bool:
    """Tell whether a guess is worth a long run, once so many outputs are `settled`."""
    # Some input is the data and, unless a name suggests state, some output is the result.
    # So a filter or a denoiser is not run on its own output.
    outputs = len(model.outputs) + _is_stateful(pair.input)
    if min(len(model.inputs), outputs) < settled + 2:
        return False
    before = max(_rms(feed.arrays[pair.input]) for feed in own)
    after = max(_rms(ys[pair.output]) for ys in own.values())
    return not before or before / _ALIKE < after < before * _ALIKE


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


def _continues(before: np.ndarray, after: np.ndarray) -> bool:
    """Tell whether an output has an input's shape, or begins with it as a growing cache does."""
    start = after[tuple(map(slice, before.shape[: after.ndim]))]
    return before.shape == after.shape or np.array_equal(start, before)


def _follows(feed: Feed, name: str, earlier: Sequence[np.ndarray]) -> bool:
    """Tell whether an input holds what an output gave on another feed."""
    known = (each for each in earlier if each.shape == feed.shapes[name] and each.size > 1)
    with np.errstate(invalid="ignore"):  # Both may be infinite.
        return any(_rms(each - feed.arrays[name]) < 1e-4 * _rms(each) for each in known)


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1)))
