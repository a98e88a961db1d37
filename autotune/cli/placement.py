"""`targets`, and a placement as a person reads it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from autotune.cli import options
from autotune.cli.output import duration, print_json, print_table

if TYPE_CHECKING:
    from autotune.targets.listing import TargetStatus
    from autotune.targets.placement import Placement

_TESTED = {
    "hardware": "run on hardware",
    "emulator": "emulated only; never run on hardware",
    "never": "from its makers' docs; never run on hardware",
}


@options.takes("runner")
def targets(settings: options.Given, json: options.Json = False) -> None:
    """Show which targets are installed, their devices, and how to get the rest."""
    from autotune.targets.listing import list_targets

    found = list_targets(settings.get("runner"))
    if json:
        print_json(found)
        return
    print(f"onnxruntime {found.runtime} on {found.processor}")
    for line in (*found.accelerators, *([f"Warning: {found.conflict}"] * bool(found.conflict))):
        print(line)
    here = [(t.name, _devices(t), _TESTED[t.tested]) for t in found.targets if t.installed]
    print_table("Installed", here, ("target", "devices", "in autotune's tests"))
    rest = [
        (t.name, t.about, _TESTED[t.tested], t.problem or t.install)
        for t in found.targets
        if not t.installed
    ]
    print_table("Not available", rest, ("target", "for", "in autotune's tests", "to get it"))


def placement_rows(placement: Placement, shown: int = 5) -> Iterator[tuple[str, str]]:
    """Describe where a model ran, unless the CPU was all that there was."""
    from autotune.targets.placement import percent

    if placement.host_seconds is None or placement.device_seconds is None:
        return
    yield "Placement", str(placement)
    host, device = duration(placement.host_seconds), duration(placement.device_seconds)
    label = f" ({placement.emulator}: not real times)" if placement.emulator else ""
    yield "", f"host {host}, device {device} with transfers counted{label}"
    for index, gap in enumerate(placement.gap[:shown]):
        what = f"{gap.count} {gap.op_type}, {percent(gap.share)}"
        yield "" if index else "Gap", f"{what}; reason: {gap.reason}"
    if more := placement.gap[shown:]:
        yield "", f"and {', '.join(dict.fromkeys(gap.op_type for gap in more))}"


def _devices(target: TargetStatus) -> str:
    if target.emulator:
        return f"{target.emulator}, whose times mean nothing"
    return ", ".join(target.devices) or "chosen by the provider"
