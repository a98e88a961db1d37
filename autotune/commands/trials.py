"""A study's trials as a table: rows, a pandas frame, or a CSV file for a spreadsheet."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from autotune.bundle.contents import PAGE, REPORT
from autotune.errors import InputError
from autotune.report.history import history
from autotune.report.schema import TrialRow
from autotune.spec import Value
from autotune.store.address import holds_study
from autotune.store.store import Store
from autotune.study.state import PROBED, dropped

if TYPE_CHECKING:
    import pandas as pd

Cell = TypeVar("Cell")

_FIRST_COLUMNS = ("trial", "status", "origin")
# Where a spreadsheet may start a cell (many locales split at semicolons), before what starts a
# formula, in its full-width form too.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
# Excel reads a file as UTF-8 only if it starts with a byte order mark.
_ENCODING = "utf-8-sig"


@dataclass(frozen=True)
class Table:
    """Every trial, with the search's own figures, and the default of each knob of the space."""

    objectives: tuple[str, ...]
    defaults: dict[str, Value]
    rows: tuple[TrialRow, ...]
    version: Literal[1] = 1

    @property
    def knobs(self) -> list[str]:
        """The knobs of the space, then any others that a given recipe had."""
        return list(dict.fromkeys([*self.defaults, *(k for row in self.rows for k in row.knobs)]))

    @property
    def columns(self) -> list[str]:
        """The header. With its prefix, no knob's name can clash or be taken for a formula."""
        gains = [f"gain.{name}" for name in self.objectives]
        knobs = [escape_formula(f"knob.{name}") for name in self.knobs]
        return [*_FIRST_COLUMNS, *gains, "error", "offload", "reason", *knobs]

    @property
    def best(self) -> TrialRow | None:
        """The trial with the largest gain on the first objective."""
        measured = (row for row in self.rows if row.gains)
        return max(measured, key=lambda row: row.gains[self.objectives[0]], default=None)

    def excerpt(self, *, best: int, latest: int) -> list[TrialRow]:
        """Pick the best trials on the first objective and the latest ones, in order."""
        measured = [row for row in self.rows if row.gains]
        measured.sort(key=lambda row: -row.gains[self.objectives[0]])
        picked = {row.trial for row in (*measured[:best], *self.rows[-latest:])}
        return [row for row in self.rows if row.trial in picked]

    def cells(self) -> list[list[Value | None]]:
        """Lay the trials out under `columns`, safe for a spreadsheet."""
        knobs, laid_out = self.knobs, []
        for row in self.rows:
            gains = [row.gains.get(name) for name in self.objectives]
            values = [row.knobs.get(name, self.defaults.get(name)) for name in knobs]
            facts = [row.trial, row.status, row.origin, *gains, row.error, row.offload, row.reason]
            laid_out.append([escape_formula(cell) for cell in (*facts, *values)])
        return laid_out


def escape_formula(cell: Cell) -> Cell | str:
    """Put an apostrophe before text that a spreadsheet would run. Numbers stay as they are."""
    return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell


def read_table(folder: Path | str) -> Table:
    """Read the trials of a study, whether or not it is running."""
    with Store.open(Path(folder).expanduser(), read_only=True) as store:
        objectives, probed = tuple(store.spec.objective), store.get(PROBED)
        out = {n: {"reason": f"dropped as a finalist: {why}"} for n, why in dropped(store).items()}
        rows = tuple(
            r.model_copy(update=out.get(r.trial)) for r in history(store.trials(), objectives)
        )
    defaults = {knob.name: knob.default for knob in probed.space.knobs} if probed else {}
    return Table(objectives, defaults, rows)


def trials(folder: Path | str) -> pd.DataFrame:
    """Return a study's trials, one a row. Its gains are the search's figures, not results."""
    import pandas as pd

    table = read_table(folder)
    figures = [name for name in table.columns if name.startswith("gain.")] + ["error", "offload"]
    frame = pd.DataFrame(table.cells(), columns=table.columns)
    return frame.astype({"trial": "int64", **dict.fromkeys(figures, "float64")})


def write_csv(table: Table, path: Path) -> None:
    """Write the table, over nothing but an earlier export."""
    path = path.expanduser()
    _require_free(path)
    rows: Iterable[Sequence[object]] = [table.columns, *table.cells()]
    try:
        with path.open("w", encoding=_ENCODING, errors="replace", newline="") as file:
            csv.writer(file).writerows(rows)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _require_free(path: Path) -> None:
    real = path.resolve()
    if any((folder / REPORT).is_file() and (folder / PAGE).is_file() for folder in real.parents):
        raise InputError(f"{path} is in a bundle, which may hold only its own files.")
    # The study's own files come and go, such as the database's journal and the handoff.
    if holds_study(real.parent) and real.suffix.lower() != ".csv":
        raise InputError(f"{path} could be one of the study's files. End its name with .csv.")
    if real.is_file():
        with real.open(encoding=_ENCODING, errors="replace") as file:
            start = file.read(100)
        if start and not start.startswith(",".join(_FIRST_COLUMNS)):
            raise InputError(f"{path} exists and is not a table of trials. Choose another name.")
