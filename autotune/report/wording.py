"""How report.html and the terminal write figures, and the few lines that head the page."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from autotune.evaluate.roofline import HotLayer
from autotune.objective.metrics import BY_TOTAL, HOLD_WHEN_EMULATED, Amounts, by_step, overall
from autotune.objective.objective import Objective
from autotune.objective.resource_limits import show_amount
from autotune.report.schema import Cost, Gain, Quality, Report
from autotune.space.recipe import Recipe
from autotune.spec import Value
from autotune.targets.placement import percent

OFFLOAD = "offload"
STOPS = {
    "budget": "its share of the budget was spent",
    "quick": "--quick tries no more",
    "trials": "it reached --trials",
    "patience": "more trials brought no gain (see --patience)",
    "goal": "it reached --goal",
    "exhausted": "the space is exhausted",
    "untimed": "no time can be won on an emulator; try --objective offload",
    "user": "you ended it",
}
HOLDS = {"model": "your original model", "inputs": "samples of your inputs"}
_SHOWN = 2
_HEADLINES = {
    "tie": "Keep your model",
    "unconfirmed": "No result is confirmed yet",
    "corrected": "The champion works where the baseline does not",
    "built": "The recipe is applied",
    "failed": "No usable model was found",
}


@dataclass(frozen=True)
class Tile:
    """One figure under the verdict."""

    label: str
    figure: str
    note: str = ""


def times(gain: float) -> str:
    """Write a gain."""
    return f"{gain:.2f}x"


def duration(seconds: float) -> str:
    """Write a time."""
    return show_amount("latency", seconds)


def small(error: float) -> str:
    """Write an error or its limit."""
    return f"{error:.3g}" if error == 0 or error >= 1e-3 else f"{error:.1e}"


def count(number: int, noun: str) -> str:
    """Write a number of things."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def knobs(values: Mapping[str, Value]) -> str:
    """Write knobs as `--set` takes them."""
    return str(Recipe(dict(values)))


def hot_layer(layer: HotLayer) -> str:
    """Say what a layer takes, how near it is to its limit, and which kernels fit it."""
    text = f"{layer.share:.0%} {layer.name} ({count(layer.nodes, 'node')})"
    if layer.of_limit is not None:
        text += f" at {layer.of_limit:.0%} of the speed that {layer.bound} allows"
    return f"{text}; " + (f"kernels: {', '.join(layer.kernels)}" if layer.kernels else "no kernel")


def is_total(strata: Sequence[Amounts], criterion: str) -> bool:
    """Tell whether the gain is the ratio of the means over all feeds."""
    return len(strata) == 1 or criterion in BY_TOTAL


def labelled(strata: Sequence[Amounts], criterion: str) -> Iterator[tuple[str, Amounts]]:
    """Give the mean that the gain is made of and then each stratum, with words for their feeds."""
    if len(strata) == 1:
        yield f"on {_few(_inputs(strata[0]))}" * bool(strata[0].shape), strata[0]
        return
    if strata and is_total(strata, criterion):
        yield f"on average over {count((mean := overall(strata)).feeds, 'feed')}", mean
    if steps := by_step(strata):
        yield from ((f"on the {name}", each) for name, each in steps.items())
        return
    for each in strata:
        own = [part for part in _inputs(each) if any(part not in _inputs(s) for s in strata)]
        yield f"on {each.feeds} of the feeds" + f", such as {_few(own)}" * bool(own), each


def agreement(quality: Quality) -> list[str]:
    """Write how many labels agree, for the outputs that agree least."""
    worst = sorted(quality.agreement, key=lambda each: each.same / each.total)[:_SHOWN]
    return [f"{each} in '{each.output}'" if len(worst) > 1 else str(each) for each in worst]


def checks(quality: Quality) -> list[str]:
    """Write what a champion was checked on."""
    parts = [
        count(quality.search_feeds, "search feed"),
        count(quality.held_out_feeds, "held-out feed"),
    ]
    stress = quality.stress or {"other sizes": len(quality.other_shapes)}
    if total := sum(stress.values()):
        parts.append(f"{count(total, 'stress input')} ({', '.join(stress)})")
    if state := quality.state:
        pairs = _few([f"{output}={name}" for output, name in state.pairs.items()])
        parts.append(
            f"{state.steps:,} steps on its own state ({pairs}; error {small(state.error)})"
        )
    if quality.sequence_steps:
        parts.append(f"{count(quality.sequence_steps, 'step')} of the program's own sequences")
    return parts


def costs(report: Report) -> Iterator[Tile]:
    """Give each cost before and after, or once where the champion is the original."""
    if report.costs is None:
        return
    before, after = map(_cost_words, (report.costs.before, report.costs.after))
    for label in before:
        if has_own_champion(report) and (before[label] or after[label]):
            yield Tile(label, f"{before[label] or 'unknown'} → {after[label] or 'unknown'}")
        elif before[label]:
            yield Tile(label, before[label])


def _cost_words(cost: Cost) -> dict[str, str]:
    return {
        "File size": show_amount("size", cost.size),
        "Peak memory": show_amount("memory", cost.memory) if cost.memory else "",
        "Load time": duration(cost.load_seconds) if cost.load_seconds else "",
        "Opset": str(cost.opset),
        "Oldest runtime": cost.oldest_runtime,
    }


def _inputs(stratum: Amounts) -> list[str]:
    return re.findall(r"\S.*?=(?:[\dx]+|scalar)(?= |$)", stratum.shape) or [stratum.shape]


def _few(parts: Sequence[str]) -> str:
    more = len(parts) - _SHOWN
    return " ".join(parts) if more <= 1 else f"{' '.join(parts[:_SHOWN])} and {more} more"


def has_own_champion(report: Report) -> bool:
    """Tell whether the champion is a candidate, and not the original or nothing."""
    return report.verdict in ("improved", "corrected", "built")


def is_real(report: Report, metric: str) -> bool:
    """Tell whether a metric means anything where the study ran."""
    return not report.placement.emulator or metric in HOLD_WHEN_EMULATED


def baseline_name(report: Report) -> str:
    """Name what candidates were paired with."""
    stood_in = report.baseline_fault and report.baseline_placement is None
    return "default CPU session" if stood_in else "baseline"


def headline(report: Report) -> str:
    """Give the result in a few words."""
    gain, placement = report.objective, report.placement
    if report.verdict != "improved":
        return _HEADLINES[report.verdict]
    if gain.name == OFFLOAD:
        return f"{percent(placement.offload)} of the arithmetic on {placement.target}"
    better = Objective.named(gain.name).better
    return f"{times(gain.estimate)} {better}" if gain.estimate else f"The champion is {better}"


def tiles(report: Report) -> Iterator[Tile]:
    """Give the champion's figure on each objective, its quality, and the size of the search."""
    if has_own_champion(report):
        gains = {gain.name: gain for gain in report.objectives}
        if speedup := report.speedup:
            gains.setdefault("latency", Gain(name="latency", **vars(speedup)))
        yield from (_objective_tile(report, gain) for gain in gains.values())
        quality = report.quality
        notes = [] if quality.error is None else [f"worst error {small(quality.error)}"]
        notes += [f"limit {small(quality.limit)}", *agreement(quality)]
        yield Tile("Quality", quality.status, ", ".join(notes))
    statuses = ", ".join(f"{number:,} {status}" for status, number in report.trials.items())
    yield Tile("Search", count(sum(report.trials.values()), "trial"), statuses)


def _objective_tile(report: Report, gain: Gain) -> Tile:
    label, objective = gain.name.capitalize(), Objective.named(gain.name)
    if gain.name == OFFLOAD:
        before = report.baseline_placement.offload if report.baseline_placement else 0
        shares = f"{percent(before)} → {percent(report.placement.offload)}"
        return Tile(label, shares, f"of the arithmetic on {report.placement.target}")
    if not is_real(report, objective.metric):
        return Tile(label, "not measured", f"times on {report.placement.emulator} mean nothing")
    shapes = report.confirmation.amounts.get(objective.metric, ()) if report.confirmation else ()
    if gain.estimate is None or gain.low is None or gain.high is None:
        if len(shapes) == 1:
            alone = show_amount(objective.metric, shapes[0].candidate)
            return Tile(label, alone, "no baseline to compare with")
        return Tile(label, "no gain known", "it was not confirmed against the baseline")
    low, high = times(gain.low), times(gain.high)
    spread = "" if low == high else f" ({low} to {high})"
    if not shapes or not is_total(shapes, report.criterion):
        over = f", with the feeds combined by {report.criterion}" if shapes else ""
        return Tile(label, times(gain.estimate), f"{objective.better}{over}{spread}")
    mean = overall(shapes)
    sides = (show_amount(objective.metric, x) for x in (mean.baseline, mean.candidate))
    return Tile(label, " → ".join(sides), f"{times(gain.estimate)}{spread}")


def replacing_the_file(report: Report) -> str:
    """Say what a user gains who can replace the file, but not change the session."""
    if report.serving is None or not has_own_champion(report):
        return ""
    if report.serving.drop_in:
        return "drop-in: replace the file with champion.onnx"
    if report.serving.unfit:
        return f"champion.onnx cannot simply replace your file: {report.serving.unfit}"
    if report.champion_sha256 == report.model_sha256:
        return "your file is unchanged: all of the gain is in the session's settings"
    if (gain := report.serving.file_alone) is None:
        return (
            "the gain needs the session's settings or libraries. There was no time to measure "
            "champion.onnx alone: `autotune validate YOURS.onnx champion.onnx` does that"
        )
    return f"without the session's settings and libraries, champion.onnx gives {gain}"
