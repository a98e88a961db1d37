"""`validate` and `replay`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.output import print_json, print_table
from autotune.settings import FEEDS, QUALITY, TARGET

if TYPE_CHECKING:
    from autotune.bundle.compare import Validation


@options.takes(*TARGET, "freeze_shapes", *FEEDS, *QUALITY, "objective", "seed")
def validate(
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="The model in use now.")],
    candidate: Annotated[
        Path, typer.Argument(metavar="CANDIDATE", help="The model to compare with it.")
    ],
    settings: options.Given,
    json: options.Json = False,
) -> None:
    """Compare any two models: structure, interface, numerics, then paired timing."""
    from autotune.api import validate

    found = validate(baseline, candidate, **settings)
    if json:
        print_json(found)
    else:
        print(f"\n{found.verdict.upper()}: {found.summary}\n")
        print_table("", _rows(found))
    raise typer.Exit(found.verdict == "wrong")


@options.takes(
    *("model", "inputs", "dataset", "evaluator", "runner", "ep_library", "custom_ops"),
    model="The original, if the bundle lacks it.",
    inputs="Feeds in place of the bundle's.",
)
def replay(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or its study.")],
    *,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Check only the files against the manifest.")
    ] = False,
    settings: options.Given,
    json: options.Json = False,
) -> None:
    """Check a bundle's files, rebuild its champion, and check quality and speed here."""
    from autotune.api import replay

    found = replay(bundle, validate_only=validate_only, **settings)
    if json:
        print_json(found)
    else:
        print(f"\n{'PASSED' if found.passed else 'FAILED'}: {found.summary}\n")
        rows = [*_rows(found.validation)] if found.validation else []
        if found.same_bytes is not None:
            rows.append(("Rebuild", "the same bytes" if found.same_bytes else "other bytes"))
        if (gain := found.recorded) and gain.estimate and gain.name != "offload":
            rows.append(("Recorded", f"{gain.estimate:.2f}x in {gain.name}"))
        rows += [("Differs", difference) for difference in found.differences]
        print_table("", [*rows, *(("Note", notice) for notice in found.notices)])
    raise typer.Exit(not found.passed)


def _rows(found: Validation) -> Iterator[tuple[str, str]]:
    from autotune.cli.placement import placement_rows
    from autotune.cli.summary import amount_rows, quality_rows

    yield from amount_rows("latency", found.latency)
    if found.quality and found.verdict != "wrong":
        yield from quality_rows(found.quality)
    if found.placement:
        yield from placement_rows(found.placement)
    yield from (("Note", notice) for notice in found.notices)
