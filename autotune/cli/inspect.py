"""`inspect`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.output import print_notes, print_result, print_table, size
from autotune.cli.placement import placement_rows
from autotune.settings import FEEDS, TARGET

if TYPE_CHECKING:
    from autotune.commands.inspect import Inspection, KnobStatus
    from autotune.model.facts import Port
    from autotune.targets.readback import Hotspot

# The rows of a ranking and of the ports without --full, and the shapes beside a time.
_TOP = 5
_NODES = 3
_PORTS = 8
_SHAPES = 2


@options.takes(
    *TARGET,
    "config",
    "freeze_shapes",
    *FEEDS,
    "samples",
    "task",
    "trust_remote_code",
    "quality",
    "space",
    "set",
    "allow",
)
def inspect(
    source: options.Source,
    settings: options.Given,
    full: Annotated[
        bool, typer.Option("--full", help="List every port and knob, for a large model too.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show what a model is, where its time goes, and what a study would search and need."""
    from autotune.commands.inspect import inspect
    from autotune.study.study_file import make_spec

    found = inspect(make_spec(source, settings, print_notes), quick=not (full or json))
    print_result(found, lambda found: _show(found, full=full), json=json)


def _show(found: Inspection, *, full: bool) -> None:
    top = None if full else _TOP
    nodes = sum(found.operators.values())
    print(f"{found.model}: {size(found.size)}, opset {found.opset}, {nodes} nodes")
    print_table("", _costs(found))
    for title, ports in (("Inputs", found.inputs), ("Outputs", found.outputs)):
        print_table(title, ((port.name, port) for port in ports) if full else _port_rows(ports))
    # A model that has run is better described by its hotspots.
    if full or not found.operator_hotspots:
        counts = ", ".join(f"{count} {op}" for op, count in found.operators.items())
        print_table("Operators", [[counts]])
        layers = found.largest_layers[:top]
        print_table("Largest layers", ((size(x.weight_bytes), x.op_type, x.name) for x in layers))
    if found.custom_operators:
        print_table("Custom operators", [[", ".join(found.custom_operators)]])
    print_table(
        "Hotspots in a default session, by operator (the profiler adds to their times)",
        ((*_hotspot(spot), f"x{spot.nodes}") for spot in found.operator_hotspots[:top]),
    )
    nodes_shown = found.node_hotspots[: None if full else _NODES]
    print_table("Hotspots by node", ((*_hotspot(spot), spot.name) for spot in nodes_shown))
    places = {"As it is": found.placement, "With frozen shapes": found.frozen_placement}
    for title, placement in places.items():
        print_table(title, placement_rows(placement, len(placement.gap)) if placement else ())
    print_table("The provider's log", ([line] for line in found.log))
    print_table("Try", ([advice] for advice in found.advice))
    _show_knobs(found, full=full)
    print_table("Notes", ([note] for note in (*found.notices, found.problem) if note))


def _costs(found: Inspection) -> Iterator[tuple[str, str]]:
    from autotune.study.budget import TRIALS

    if found.run_seconds is not None:
        sizes = ((name, "x".join(map(str, s)) or "scalar") for name, s in found.run_shapes.items())
        shapes = [f"{name} {shape}" for name, shape in _alike(sizes)]
        where = ", ".join(shapes[:_SHAPES]) + ", ..." * (len(shapes) > _SHAPES)
        yield "One run", f"{_ms(found.run_seconds)} in a default session, on {where or 'no input'}"
    if found.budget_seconds:
        minutes = found.budget_seconds // 60
        yield "Budget", f"--budget {minutes}m should allow about {TRIALS} trials and a confirmation"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def _hotspot(spot: Hotspot) -> tuple[str, str, str]:
    return f"{spot.share:6.1%}", f"{_ms(spot.seconds):>10}", spot.op_type


def _alike(items: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Join the names that have one description and differ only in their numbers."""
    groups = defaultdict(list)
    for name, description in items:
        groups[re.sub(r"\d+", "*", name), description].append(name)
    return [
        (f"{pattern} ({len(names)} alike)" if len(names) > 1 else names[0], description)
        for (pattern, description), names in groups.items()
    ]


def _port_rows(ports: Sequence[Port]) -> list[tuple[str, str]]:
    rows = _alike((port.name, str(port)) for port in ports)
    if len(rows) > _PORTS:
        rows[_PORTS - 1 :] = [(f"and {len(rows) - _PORTS + 1} more", "--full lists them")]
    return rows


def _show_knobs(found: Inspection, *, full: bool) -> None:
    from autotune.space.recipe import show

    included = [knob for knob in found.knobs if knob.included]
    left_out = _by_evidence([knob for knob in found.knobs if not knob.included])
    if full:
        rows = ((k.name, " ".join(map(show, k.values)), k.evidence) for k in included)
        print_table("Knobs in the space", rows, ("knob", "values", "evidence"))
        print_table("Knobs left out", left_out)
    elif found.knobs:
        evidence, first = {knob.name: knob.evidence for knob in included}, found.worth_trying[:_TOP]
        more = [(f"{len(included) - len(first)} others", "--full lists them")]
        rows_shown = [(name, evidence[name]) for name in first]
        print_table("Worth trying", rows_shown + more * (len(included) > len(first)))
        # The reasons that name a flag are those that the user can act on.
        shown = [(names, reason) for names, reason in left_out if "--" in reason]
        others = sum(len(names.split()) for names, reason in left_out if "--" not in reason)
        rest = [(f"{others} others", "they do not apply; --full says why")] * bool(others)
        print_table("Knobs left out", [*shown, *rest])
    elif not found.problem:
        from autotune.report.advice import product_share

        share = product_share(found.operator_hotspots)
        products = f"they act on the {share:.0%} of the run in products, convolutions and attention"
        flags = [("--allow native, --quality close", products)] if share else []
        knobs = ("the knobs", "finding them takes long for a model of this size; --full does")
        print_table("Worth trying", [*flags, knobs])


def _by_evidence(knobs: Sequence[KnobStatus]) -> list[tuple[str, str]]:
    """Give a row to each reason, and fold a knob into the one that it belongs to."""
    reasons = {knob.name: knob.evidence for knob in knobs}
    names = defaultdict(list)
    for name, reason in reasons.items():
        if "." not in name or reasons.get(name.split(".")[0]) != reason:
            names[reason].append(name)
    return [(", ".join(listed), reason) for reason, listed in names.items()]
