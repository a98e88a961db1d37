"""`validate` and `replay`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import handled, print_json, print_table

if TYPE_CHECKING:
    from autotune.bundle.compare import Validation


def validate(
    invocation: typer.Context,
    baseline: Annotated[Path, typer.Argument(metavar="BASELINE", help="The model of today.")],
    candidate: Annotated[Path, typer.Argument(metavar="CANDIDATE", help="The model to judge.")],
    ep: options.Ep = None,
    ep_option: options.EpOption = None,
    threads: options.Threads = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    freeze_shapes: options.FreezeShapes = None,
    inputs: options.Inputs = None,
    dataset: options.Dataset = None,
    batch_size: options.BatchSize = None,
    shape: options.Shape = None,
    quality: options.Quality = None,
    measure: options.Measure = None,
    mask: options.Mask = None,
    state: options.State = None,
    evaluator: options.Evaluator = None,
    max_drop: options.MaxDrop = None,
    lower_is_better: options.LowerIsBetter = None,
    objective: options.Objective = None,
    seed: options.Seed = None,
    json: options.Json = False,
) -> None:
    """Judge any two models: structure, interface, numerics, then paired timing."""
    with handled():
        from autotune.api import validate

        found = validate(**options.settings(invocation))
        if json:
            print_json(found)
        else:
            print(f"\n{found.verdict.upper()}: {found.summary}\n")
            print_table("", _rows(found))
    raise typer.Exit(found.verdict == "wrong")


def replay(
    invocation: typer.Context,
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle, or its study.")],
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Check only the files against the manifest.")
    ] = False,
    model: Annotated[Path | None, flag("FILE", "The original, if the bundle lacks it.")] = None,
    inputs: Annotated[Path | None, flag("FILE.npz|DIR", "Feeds in place of the bundle's.")] = None,
    dataset: options.Dataset = None,
    evaluator: options.Evaluator = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    json: options.Json = False,
) -> None:
    """Check a bundle's files, rebuild its champion, and check quality and speed here."""
    with handled():
        from autotune.api import replay

        found = replay(**options.settings(invocation))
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
