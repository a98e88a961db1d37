"""`worker`: a distributed worker."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import print_json
from autotune.errors import InputError


@options.takes(
    *("model", "inputs", "dataset", "evaluator", "custom_ops", "load_calibration", "runner"),
    model="The model. Default: where `tune` had it.",
    inputs="The feeds, likewise.",
    load_calibration="The saved ranges, likewise.",
)
def worker(
    *,
    folder: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="The study's folder, if it is here.")
    ] = None,
    storage: Annotated[str | None, flag("URL", "The database that `tune` was given.")] = None,
    study: Annotated[str | None, flag("NAME", "Default: the one that is running there.")] = None,
    settings: options.Given,
    wait: Annotated[str, flag("TIME", "For the study to start. Default: 30s.")] = "30s",
    json: options.Json = False,
) -> None:
    """Run trials for a study that `tune` or `resume` is running, here or on another machine."""
    if (folder is None) == (storage is None):
        raise InputError("Give either the study's folder or --storage.")
    from autotune.spec import seconds
    from autotune.study.progress import Progress
    from autotune.study.worker import work

    place = folder or storage or ""
    where = place if storage is not None or "://" in place else Path(place).expanduser()
    done = work(where, study, settings, seconds("wait", wait), Progress())
    if json:
        print_json(done)
    else:
        print(f"The search of {done.study} has ended. Trials run here: {done.trials}.")
