"""`--warm-start`: another study's winning knobs, as hints for this model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from autotune.bundle.contents import BUNDLE, RECIPE, read_recipe
from autotune.errors import InputError
from autotune.space.precision import KEEP_FLOAT, QUANTIZE
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.address import holds_study
from autotune.store.ranking import promising, top_trials
from autotune.store.store import Store
from autotune.study.search.initial_recipes import Values
from autotune.study.state import REPORT

_WINNERS = 3


def winning_knobs(folder: Path) -> list[Values]:
    """Read a bundle's recipe, or a study's champion and best trials."""
    if holds_study(folder):
        with Store.open(folder, read_only=True) as store:
            report, top = store.get(REPORT), top_trials(filter(promising, store.trials()), _WINNERS)
        champion = {change.knob: change.value for change in report.changes} if report else {}
        return [*filter(None, [champion, *(trial.recipe.knobs for trial in top)])]
    for path in (folder / RECIPE, folder / BUNDLE / RECIPE):
        if path.is_file():
            return [*filter(None, [read_recipe(path).knobs])]
    raise InputError(f"--warm-start: {folder} is neither a study nor a bundle.")


def hints(space: Space, seeds: Mapping[str, Value], winners: Sequence[Values]) -> Iterator[Values]:
    """Keep the knobs that have evidence here. Sizes and rankings come from this model's own."""
    sized = {k.name for k in space.free if k.kernel and k.parameter == "min_size"} | {KEEP_FLOAT}
    for winner in winners:
        values = {name: v for name, v in space.adopted(winner).items() if name not in sized}
        own = {name: value for name, value in seeds.items() if name in sized}
        if ranking := space.rankings.get(str(values.get(QUANTIZE))):
            own[KEEP_FLOAT] = ranking.seed
        yield own | values
