"""The samples of a study's feeds that its bundle holds."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable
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


def write_samples(folder: Path, feeds: Feeds, *, with_data: bool) -> None:
    """Store one timed feed, and the feeds to check. Without data, only their description."""
    chosen, entries, size = [], [], 0
    timed = dict.fromkeys(feeds.workload)
    in_turn = filter(None, chain(*zip_longest(feeds.held_out, feeds.search)))
    for index, feed in enumerate(dict.fromkeys((*timed, *in_turn))):
        size += feed.nbytes
        if feed not in timed and (index >= _MAX_FEEDS or size > _MAX_BYTES):
            break
        chosen.append(feed)
        inputs = {n: {"dtype": feed.dtypes[n].name, "shape": s} for n, s in feed.shapes.items()}
        role = "held_out" if feed in feeds.held_out else "search"
        entries.append({"role": role, "sha256": feed.digest(), "inputs": inputs})
    if with_data:
        _save(folder / _TIMED, feeds.typical.arrays.items())
        members = ((f"{i}/{n}", a) for i, feed in enumerate(chosen) for n, a in feed.arrays.items())
        _save(folder / _CHECKED, members)
    manifest = {"version": 1, "included": with_data, "made_up": feeds.made_up, "feeds": entries}
    (folder / INPUTS_MANIFEST).write_bytes(json.dumps(manifest, indent=2).encode() + b"\n")


def read_samples(folder: Path, reader: FeedReader) -> tuple[list[Feed], set[str], bool]:
    """Return a bundle's feeds, the names of those that its search saw, and if they are made up."""
    try:
        manifest = json.loads((folder / INPUTS_MANIFEST).read_bytes())
        if not manifest["included"]:
            raise InputError(f"{folder} was written without its inputs. Give --inputs.")
        entries = list(enumerate(manifest["feeds"]))
        members = {f"sample {i}": {n: f"{i}/{n}" for n in entry["inputs"]} for i, entry in entries}
        seen = {f"sample {i}" for i, entry in entries if entry["role"] == "search"}
        made_up = bool(manifest["made_up"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The inputs in {folder} cannot be read: {error}.") from None
    if not members:
        raise InputError(f"{folder / INPUTS_MANIFEST} lists no feed. Give --inputs.")
    return reader.samples(folder / _CHECKED, members), seen, made_up


def _save(path: Path, arrays: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """Write an NPZ file; `np.savez` would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                plain = array.astype(str) if array.dtype == object else array
                np.lib.format.write_array(member, plain, allow_pickle=False)
