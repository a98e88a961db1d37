"""`kernels` and its commands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune import kernels
from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import duration, print_json, print_notes, print_result, print_table
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.kernels.comparison import Comparison
    from autotune.kernels.crossover import Crossover
    from autotune.kernels.manage import Listing

app = typer.Typer(help="Kernel thresholds, and the cache that holds them.", no_args_is_help=True)
cache_app = typer.Typer(help="Locate, inspect or remove the cache.", no_args_is_help=True)

Kernel = Annotated[str, typer.Argument(metavar="KERNEL", help="As `kernels list` names it.")]
Kernels = Annotated[list[str] | None, typer.Argument(metavar="[KERNEL]...", help="Default: all.")]
_on_a_target = options.takes(
    "ep",
    "threads",
    ep="The target. Default: cpu.",
    threads="The thread count. Default: the number of cores.",
)
CacheFile = Annotated[Path | None, flag("FILE", "Another cache file than the default.")]


@app.command("list")
@_on_a_target
def list_(
    *,
    names: Kernels = None,
    settings: options.Given,
    cache: CacheFile = None,
    json: options.Json = False,
) -> None:
    """Show each kernel's default, cached and active values, and their source."""
    print_result(kernels.list_kernels(names or (), **settings, cache=cache), _show, json=json)


@app.command()
@_on_a_target
def calibrate(
    *,
    names: Kernels = None,
    settings: options.Given,
    cache: CacheFile = None,
    only_missing: Annotated[
        bool, typer.Option("--only-missing", help="Skip kernels that have a profile.")
    ] = False,
    save: Annotated[bool, typer.Option(help="Write the results to the cache.")] = True,
    time_limit: Annotated[str, flag("TIME", "For each kernel. Default: 20s.")] = "20s",
    memory_mb: Annotated[int, flag("N", "Skip cases that need more. Default: 1024.")] = 1024,
    json: options.Json = False,
) -> None:
    """Measure the size from which each kernel beats the stock one."""
    listing = kernels.calibrate(
        names or (),
        **settings,
        cache=cache,
        only_missing=only_missing,
        save=save,
        time_limit=time_limit,
        memory_mb=memory_mb,
        progress=print_notes,
    )
    print_result(listing, _show, json=json)


@app.command("set")
@_on_a_target
def set_(
    kernel: Kernel,
    values: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUE...", help="Such as min_size=64.")
    ],
    settings: options.Given,
    cache: CacheFile = None,
    json: options.Json = False,
) -> None:
    """Store values for some of a kernel's parameters."""
    listing = kernels.set_parameters(kernel, _pairs(values), **settings, cache=cache)
    print_result(listing, _show, json=json)


@app.command()
@_on_a_target
def compare(
    kernel: Kernel,
    parameter: Annotated[list[str], flag("NAME=default,A,B", "Values to compare. Repeatable.")],
    cases: Annotated[str, flag("REGEX", "Picks cases by label; . is all.", "--cases", "--regex")],
    criterion: Annotated[
        str,
        flag(
            "NAME",
            "average, sum, median, max-latency, average-speedup, median-speedup or max-speedup.",
        ),
    ],
    settings: options.Given,
    cache: CacheFile = None,
    timeout: Annotated[str, flag("TIME", "For each case. Default: 20s.")] = "20s",
    output: Annotated[Path | None, flag("FILE.csv", "Also write the table as CSV.")] = None,
    json: options.Json = False,
) -> None:
    """Time every combination of parameter values over some cases. Changes no cache."""
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise InputError(f"Cannot write {output}: give a file in a folder that exists.")
    lists = {name: [v.strip() for v in text.split(",")] for name, text in _pairs(parameter).items()}
    comparison = kernels.compare(
        kernel,
        lists,
        cases=cases,
        criterion=criterion,
        **settings,
        cache=cache,
        timeout=timeout,
        progress=print_notes,
    )
    print_result(comparison, _show_comparison, json=json)
    if output:
        comparison.write_csv(output)


@cache_app.command()
def path(json: options.Json = False) -> None:
    """Print where the cache is."""
    print_result({"path": kernels.cache_path()}, lambda found: print(found["path"]), json=json)


@cache_app.command()
@_on_a_target
def inspect(settings: options.Given, cache: CacheFile = None, json: options.Json = False) -> None:
    """List every stored profile, and mark those that match this machine."""
    found = kernels.inspect_cache(**settings, cache=cache)
    if json:
        print_json(found)
        return
    print(f"{found.path}: {found.status}, {len(found.entries)} profiles")
    rows = (
        (
            entry.profile.kernel,
            "yes" if entry.local else "no",
            _values(entry.profile.values),
            len(entry.profile.sites),
            entry.profile.host,
        )
        for entry in found.entries
    )
    print_table("", rows, ("kernel", "local", "values", "timed sites", "host"))
    print_notes(*found.diagnostics)


@cache_app.command()
def remove(cache: CacheFile = None, json: options.Json = False) -> None:
    """Delete the cache, so that the portable defaults apply again."""
    removed = kernels.remove_cache(cache=cache)
    file = cache or kernels.cache_path()
    text = f"Removed {file}." if removed else f"There is no {file}."
    print_result({"path": file, "removed": removed}, lambda _: print(text), json=json)


app.add_typer(cache_app, name="cache")


def _pairs(items: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise InputError(f"Write '{item}' as NAME=VALUE.")
        if name in pairs:
            raise InputError(f"The parameter '{name}' is given twice.")
        pairs[name] = value
    return pairs


def _values(values: Mapping[str, object] | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (values or {}).items()) or "-"


def _crossover(crossover: Crossover | None) -> str:
    if crossover is None:
        return "not calibrated"
    if crossover.threshold is None:
        return "no stable win" + ("" if crossover.complete else " within the limits")
    where = "bracketed at" if crossover.status == "bracketed" else "at or below"
    return f"{where} {crossover.threshold}"


def _show(listing: Listing) -> None:
    print(f"{listing.host}\nCache: {listing.cache}{' (updated)' * listing.saved}\n")
    rows = (
        (
            k.kernel,
            *map(_values, (k.defaults, k.cached, k.active)),
            k.source,
            _crossover(k.crossover),
        )
        for k in listing.kernels
    )
    print_table("", rows, ("kernel", "default", "cached", "active", "source", "crossover"))
    print_notes(*listing.diagnostics)


def _show_comparison(comparison: Comparison) -> None:
    print_table("Cases", ([label] for label in comparison.cases))
    rows = []
    for each in comparison.sets:
        s = each.scores
        times = (s.average, s.sum, s.median, s.max_latency)
        speedups = (s.average_speedup, s.median_speedup, s.max_speedup)
        rows.append(
            (
                "*" * each.selected,
                _values(each.parameters),
                *(duration(time) if time else "-" for time in times),
                *(f"{speedup:.2f}x" if speedup else "-" for speedup in speedups),
                each.timeouts,
            )
        )
    header = ("", "values", "average", "sum", "median", "max", "avg up", "median up", "max up")
    print_table(f"Sets (* is the best by {comparison.criterion})", rows, (*header, "time-outs"))
    print_notes(*comparison.diagnostics)
