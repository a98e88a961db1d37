"""The samples of a study's feeds that its bundle holds."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.model.feed_files import FeedReader
from autotune.model.feeds import Feed, Feeds

INPUTS_MANIFEST = "inputs_manifest.json"
_TIMED = "perf_input.npz"
_CHECKED = "eval_inputs.npz"
# Enough to calibrate on and still hold 16 out, unless they are large.
_MAX_FEEDS = 48
_MAX_BYTES = 32 << 20


@dataclass(frozen=True)
class Samples:
    """A bundle's feeds, the names of those that its search saw, and the weight of each name."""

    feeds: list[Feed]
    seen: set[str]
    weights: dict[str, int]
    made_up: bool


def choose_samples(feeds: Feeds, needed: Sequence[Feed]) -> list[Feed]:
    """Add to the `needed` feeds as many others as a bundle has room for."""
    chosen, size, required = [], 0, dict.fromkeys((*needed, feeds.typical))
    in_turn = filter(None, chain(*zip_longest(feeds.held_out, feeds.search)))
    for index, feed in enumerate(dict.fromkeys((*required, *in_turn))):
        size += feed.nbytes
        if feed not in required and (index >= _MAX_FEEDS or size > _MAX_BYTES):
            break
        chosen.append(feed)
    return chosen


def write_samples(
    folder: Path, feeds: Feeds, chosen: Mapping[Feed, int], *, with_data: bool
) -> None:
    """Store one timed feed, and the `chosen` ones with their weights, or only their description."""
    entries = []
    for feed, weight in chosen.items():
        inputs = {n: {"dtype": feed.dtypes[n].name, "shape": s} for n, s in feed.shapes.items()}
        role = "held_out" if feed in feeds.held_out else "search"
        entries.append({"role": role, "sha256": feed.digest(), "inputs": inputs, "weight": weight})
    if with_data:
        save_arrays(folder / _TIMED, feeds.typical.arrays.items())
        members = ((f"{i}/{n}", a) for i, feed in enumerate(chosen) for n, a in feed.arrays.items())
        save_arrays(folder / _CHECKED, members)
    manifest = {"version": 1, "included": with_data, "made_up": feeds.made_up, "feeds": entries}
    (folder / INPUTS_MANIFEST).write_bytes(json.dumps(manifest, indent=2).encode() + b"\n")


def read_samples(folder: Path, reader: FeedReader) -> Samples:
    """Read the feeds that a bundle holds."""
    try:
        manifest = json.loads((folder / INPUTS_MANIFEST).read_bytes())
        if not manifest["included"]:
            raise InputError(f"{folder} was written without its inputs. Give --inputs.")
        entries = list(enumerate(manifest["feeds"]))
        members = {f"sample {i}": {n: f"{i}/{n}" for n in entry["inputs"]} for i, entry in entries}
        seen = {f"sample {i}" for i, entry in entries if entry["role"] == "search"}
        weights = {f"sample {i}": max(1, int(entry.get("weight", 1))) for i, entry in entries}
        made_up = bool(manifest["made_up"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The inputs in {folder} cannot be read: {error}.") from None
    if not members:
        raise InputError(f"{folder / INPUTS_MANIFEST} lists no feed. Give --inputs.")
    return Samples(reader.samples(folder / _CHECKED, members), seen, weights, made_up)


def save_arrays(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Write an NPZ file; `np.savez` would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
