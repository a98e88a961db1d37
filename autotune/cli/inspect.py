"""`inspect`."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import typer

from autotune.cli import options
from autotune.cli.output import handled, print_json, print_table, size
from autotune.cli.placement import placement_rows

if TYPE_CHECKING:
    from autotune.study.inspection import Inspection


def inspect(
    context: typer.Context,
    source: options.Source,
    ep: options.Ep = None,
    ep_option: options.EpOption = None,
    threads: options.Threads = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    config: options.Config = None,
    freeze_shapes: options.FreezeShapes = None,
    inputs: options.Inputs = None,
    dataset: options.Dataset = None,
    batch_size: options.BatchSize = None,
    shape: options.Shape = None,
    quality: options.Quality = None,
    space: options.Space = None,
    set: options.Set = None,
    allow: options.Allow = None,
    json: options.Json = False,
) -> None:
    """Show what a model is, where its time goes, and which knobs a study would search."""
    with handled():
        from autotune.study.inspection import inspect
        from autotune.study.study_file import make_spec

        found = inspect(make_spec(source, options.settings(context)))
        if json:
            print_json(found)
        else:
            _show(found)


def _left_out(found: Inspection) -> list[tuple[str, str]]:
    """Give a row to each reason, and fold a knob into the one that it belongs to."""
    reasons = {knob.name: knob.evidence for knob in found.knobs if not knob.included}
    names = defaultdict(list)
    for name, reason in reasons.items():
        if "." not in name or reasons.get(name.split(".")[0]) != reason:
            names[reason].append(name)
    return [(", ".join(listed), reason) for reason, listed in names.items()]


def _show(found: Inspection) -> None:
    from autotune.space.recipe import show

    nodes = sum(found.operators.values())
    print(f"{found.model}: {size(found.size)}, opset {found.opset}, {nodes} nodes")
    print_table("Inputs", ((port.name, port) for port in found.inputs))
    print_table("Outputs", ((port.name, port) for port in found.outputs))
    print_table("Operators", [[", ".join(f"{n} {op}" for op, n in found.operators.items())]])
    print_table("Custom operators", [[", ".join(found.custom_operators) or "none"]])
    print_table(
        "Largest layers",
        ((size(layer.weight_bytes), layer.op_type, layer.name) for layer in found.largest_layers),
    )
    print_table(
        "Hotspots in a default session, by operator",
        (
            (f"{spot.share:6.1%}", spot.op_type, f"x{spot.nodes}")
            for spot in found.operator_hotspots
        ),
    )
    print_table(
        "Hotspots by node",
        ((f"{spot.share:6.1%}", spot.op_type, spot.name) for spot in found.node_hotspots),
    )
    places = {"As it is": found.placement, "With frozen shapes": found.frozen_placement}
    for title, placement in places.items():
        print_table(title, placement_rows(placement, len(placement.gap)) if placement else ())
    print_table("The provider's log", ([line] for line in found.log))
    print_table("Try", ([advice] for advice in found.advice))
    print_table(
        "Knobs in the space",
        ((k.name, " ".join(map(show, k.values)), k.evidence) for k in found.knobs if k.included),
        ("knob", "values", "evidence"),
    )
    print_table("Knobs left out", _left_out(found))
    print_table("Notes", ([note] for note in (*found.notices, found.problem) if note))
