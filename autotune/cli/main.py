"""The `autotune` command. Each command imports what it needs only once it runs."""

from __future__ import annotations

from typing import Annotated

import typer

from autotune.cli import evidence, inspect, kernels, placement, review, study, worker
from autotune.cli.process import guard_streams, stop_on_signals

app = typer.Typer(
    help="Find the fastest form of an ONNX model that is still right, and prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(study.init)
app.command()(study.tune)
app.command()(study.resume)
app.command()(worker.worker)
app.command()(study.status)
app.command()(review.trials)
app.command()(review.dashboard)
app.command()(study.export)
app.command()(inspect.inspect)
app.command()(placement.targets)
app.command()(evidence.validate)
app.command()(study.build)
app.command()(evidence.replay)
app.add_typer(kernels.app, name="kernels")


def _version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(metadata.version("onnx-autotune"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    stop_on_signals()
    guard_streams()
    app(prog_name="autotune")
