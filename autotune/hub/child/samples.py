"""Reading raw samples: lines of text, a table, a folder of files, or a data set on the hub."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from autotune.errors import InputError
from autotune.hub.sample_files import SUFFIXES, TABLES, data_set
from autotune.hub.tasks import EMBEDDING, RERANKING, Task

# One text or a pair of them, or an image or a sound as a path or as bytes.
Sample = tuple[Any, ...]

MAX_FILE_BYTES = 256 << 20
_STREAMED = {"text": 2048, "image": 128, "sound": 128}
_PAIRS = [
    *itertools.product(("query", "question"), ("passage", "document", "text", "answer", "context")),
    *(("sentence1", "sentence2"), ("question1", "question2"), ("premise", "hypothesis")),
    *(("text", "text_pair"), ("text1", "text2"), ("anchor", "positive"), ("query", "positive")),
]
_COLUMNS: dict[str, list[tuple[str, ...]]] = {
    "text": [*_PAIRS, ("text",), ("sentence",), ("content",)],
    "image": [("image",), ("img",), ("path",), ("file",)],
    "sound": [("audio",), ("path",), ("file",)],
}


def count_samples(source: str, task: Task) -> int:
    """Read the samples once, so that bad ones are refused before the slow export."""
    return len(read_samples(source, task))


def read_samples(source: str, task: Task) -> list[Sample]:
    """Return the samples that a task can use, in their order."""
    path = Path(source)
    if named := data_set(source):
        samples = _from_table(_streamed(named, _STREAMED[task.media]), task, source)
    else:
        samples = (_from_folder if path.is_dir() else _from_file)(path, task)
    if not samples:
        raise InputError(f"{source} holds no {task.media}.")
    if task == RERANKING and (single := next((s for s in samples if len(s) != 2), None)):
        raise InputError(
            f"A reranker takes pairs, but {source} has {single[0][:40]!r} alone. Give a table with "
            "the columns query and passage, or lines with a tab between the two. If the model "
            "scores single texts, give --task text-classification."
        )
    if task == EMBEDDING:
        return [(text,) for text in dict.fromkeys(itertools.chain(*samples))]
    if len({len(sample) for sample in samples}) > 1:
        raise InputError(f"{source} has both single texts and pairs, which a tab separates.")
    return samples


def _from_folder(folder: Path, task: Task) -> list[Sample]:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES[task.media] and not path.name.startswith(".")
    )
    return [(_text(file) if task.media == "text" else file,) for file in files]


def _from_file(path: Path, task: Task) -> list[Sample]:
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Give a part of it.")
    if suffix in TABLES:
        return _from_table(_table(path), task, str(path))
    if task.media != "text" or suffix not in ("", *SUFFIXES["text"]):
        wanted = "lines in a .txt file" if task.media == "text" else f"a folder of {task.media}s"
        raise InputError(
            f"For {task.name}, --samples takes {wanted} or a table ({', '.join(TABLES)}), not "
            f"{path.name}. Arrays go to --inputs."
        )
    lines = (line.strip() for line in _text(path).split("\n"))
    return [tuple(line.split("\t", 1)) for line in lines if line]


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from None


def _table(path: Path) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return pd.read_parquet(path)
        text = io.StringIO(_text(path))
        if suffix == ".jsonl":
            return pd.read_json(text, lines=True, dtype=False)
        options: dict[str, Any] = {"dtype": str, "na_filter": False, "skipinitialspace": True}
        if suffix == ".tsv":
            options |= {"sep": "\t", "quoting": csv.QUOTE_NONE}
        return pd.DataFrame(pd.read_csv(text, **options))
    except ValueError as error:
        raise InputError(f"{path} cannot be read as a table: {str(error).strip()}") from None


def _from_table(table: pd.DataFrame, task: Task, source: str) -> list[Sample]:
    columns = {str(name).strip().lower(): name for name in table.columns}
    chosen = next((each for each in _COLUMNS[task.media] if columns.keys() >= {*each}), None)
    if chosen is None or not isinstance(table.index, pd.RangeIndex):
        usual = {"sound": "audio"}.get(task.media, task.media)
        wanted = "query and passage" if task == RERANKING else usual
        raise InputError(
            f"{source} has the columns {[*columns]}. For {task.name}, its first row has to name "
            f"every column, and among them {wanted}."
        )
    rows = table[[columns[name] for name in chosen]].dropna().to_numpy().tolist()
    if task.media == "text":
        texts = (tuple(str(cell).strip() for cell in row) for row in rows)
        return [sample for sample in texts if any(sample)]
    return [(_media(cell, Path(source).parent),) for (cell,) in rows]


def _media(cell: Any, folder: Path) -> Path | io.BytesIO:
    """A table has a file's path, or its bytes as the hub's data sets store them."""
    if isinstance(cell, dict):
        return io.BytesIO(cell["bytes"]) if cell.get("bytes") else folder / cell["path"]
    return folder / str(cell).strip()


def _streamed(named: re.Match[str], count: int) -> pd.DataFrame:
    import datasets

    name, subset, split = named.groups()
    try:
        splits = datasets.load_dataset(name, subset, streaming=True)
        order: Sequence[str] = [split] if split else ["validation", "test", *splits]
        if (chosen := next((each for each in order if each in splits), None)) is None:
            raise ValueError(f"its splits are {', '.join(splits)}")
        return pd.DataFrame(list(splits[chosen].decode(False).take(count)))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is no file or folder, and as a data set: {reason}") from None
