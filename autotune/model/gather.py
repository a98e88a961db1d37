"""From a study's settings to its feeds."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from autotune.errors import InputError
from autotune.model.facts import ModelFacts
from autotune.model.feed_files import FeedReader
from autotune.model.feeds import Feeds, divide
from autotune.model.made_up import make_up
from autotune.model.recorded import read_weights, sequence_files
from autotune.model.samples import INPUTS_MANIFEST, read_samples
from autotune.spec import Spec

# Every trial runs every search feed. Rounding errors vary little between feeds and
# quantization errors vary a lot, so only a lossy study pays for the larger number.
_SEARCH_FEEDS_STRICT = 8
_SEARCH_FEEDS_LOSSY = 24
_MADE_UP = "No --inputs or --dataset: the feeds are made up, so quality is only provisional."
_NUMPY_TYPE = re.compile(r"(u?int|float)(8|16|32|64)|complex\d+|bool|str")


def load_feeds(spec: Spec, facts: ModelFacts, *, strided: bool = False) -> Feeds:
    """Read or make up the feeds, and divide them."""
    for port in facts.inputs:
        if not port.tensor:
            raise InputError(
                f"The input '{port.name}' is a {port}, and feeds can hold only tensors. "
                "Export the model with tensor inputs."
            )
    for port in (*facts.inputs, *facts.outputs):
        if port.tensor and not _NUMPY_TYPE.fullmatch(port.dtype):
            raise InputError(
                f"'{port.name}' is {port.dtype}, which NumPy cannot hold. Export the model with a "
                "Cast at its inputs and outputs."
            )
    reader, made_up = FeedReader(facts, strided=strided), not (spec.inputs or spec.dataset)
    seen: set[str] = set()
    guesses: list[str] = []
    weights: dict[str, int] = {}
    sequences: tuple[Path, ...] = ()
    if spec.inputs and (spec.inputs / INPUTS_MANIFEST).is_file():
        samples = read_samples(spec.inputs, reader)
        feeds, notices = samples.feeds, reader.notices
        seen, weights, made_up = samples.seen, samples.weights, samples.made_up
    elif spec.inputs:
        feeds, notices = reader.inputs(spec.inputs), reader.notices
        weights, sequences = read_weights(spec.inputs), sequence_files(spec.inputs)
        if len(feeds) == 1:
            notices.append("--inputs holds a single feed. If it stacks samples, use --dataset.")
        if spec.shape or (spec.batch_size and not spec.samples):
            notices.append("The shapes in --inputs win over --shape and --batch-size.")
    elif spec.dataset:
        feeds, notices = reader.dataset(spec.dataset, spec.batch_size), reader.notices
        if spec.shape:
            notices.append("The shapes in --dataset win over --shape.")
    else:
        feeds, guesses = make_up(facts, spec)
        notices = [_MADE_UP, *guesses]
    divided = divide(
        feeds,
        search_limit=_SEARCH_FEEDS_LOSSY if spec.lossy else _SEARCH_FEEDS_STRICT,
        seed=spec.seed,
        made_up=made_up,
        notices=notices,
        seen=seen,
        weights=weights,
    )
    return replace(divided, guesses=tuple(guesses), sequences=sequences)
