"""`run`: a program with its champions and, to compare, in turns without them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import Any, Literal

from autotune.apps.program import Finished, run_program
from autotune.disk import scratch_folder
from autotune.errors import AutotuneError
from autotune.measure.stats import Interval, jackknife

_SHOWN = 200


@dataclass(frozen=True)
class Times:
    """Mean seconds without and with the champions, and the total over the total."""

    before: float
    after: float
    speedup: Interval

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]]) -> Times:
        """Bound the gain, with each pair of runs as one observation."""
        before, after = (sum(side) for side in zip(*pairs, strict=True))
        speedup = jackknife(before / after, [(before - b) / (after - a) for b, a in pairs])
        return cls(before / len(pairs), after / len(pairs), speedup)


@dataclass(frozen=True)
class Comparison:
    """A program with and without champions: its wall time, its time in models, and its output.

    The output `varies` if the program alone does not print the same twice. `difference` has the
    first of the `differing_lines`, from both sides.
    """

    pairs: int
    end_to_end: Times
    models: Times | None
    champions_used: list[str]
    output: Literal["same", "different", "varies", "empty"]
    difference: tuple[str, str] | None
    differing_lines: int = 0
    version: Literal[1] = 1


def run_with(command: Sequence[str], champions: Sequence[dict[str, Any]]) -> Finished:
    """Run a program once with the champions, on this command's own streams."""
    with scratch_folder() as scratch:
        return run_program(command, scratch, champions, timed=True)


def champions_used(runs: Sequence[Finished]) -> list[str]:
    """Name the champions that any of these runs called."""
    return sorted({part.about["champion"] for run in runs for part in run.parts} - {""})


def compare(
    command: Sequence[str],
    champions: Sequence[dict[str, Any]],
    pairs: int,
    say: Callable[[str], None],
) -> Comparison:
    """Run a program in pairs, in alternating order, after one run that fills the file cache."""
    with scratch_folder() as scratch:
        folders = (scratch / str(number) for number in count())

        def once(tuned: bool) -> Finished:
            run = run_program(
                command, next(folders), champions if tuned else (), timed=True, capture=True
            )
            if run.status:
                side = "with" if tuned else "without"
                raise AutotuneError(
                    f"The program ended with status {run.status} {side} the champions."
                )
            return run

        first, runs = once(tuned=False), []
        for index in range(pairs):
            pair = {tuned: once(tuned) for tuned in (index % 2 == 0, index % 2 == 1)}
            runs.append((pair[False], pair[True]))
            times = " -> ".join(f"{run.seconds:.2f} s" for run in runs[-1])
            say(f"Pair {index + 1} of {pairs}: {times}")
    inside = [(_in_models(before), _in_models(after)) for before, after in runs]
    own = {first.output, *(before.output for before, _ in runs)}
    other = next((after.output for _, after in runs if after.output not in own), None)
    lines = _differing(first.output, next(iter(own - {first.output}), other))
    return Comparison(
        pairs=pairs,
        end_to_end=Times.of([(before.seconds, after.seconds) for before, after in runs]),
        models=Times.of(inside) if all(map(all, inside)) else None,
        champions_used=champions_used([after for _, after in runs]),
        output=(
            "varies"
            if len(own) > 1
            else "different"
            if other is not None
            else "same"
            if first.output
            else "empty"
        ),
        difference=_around_difference(*lines[0]) if lines else None,
        differing_lines=len(lines),
    )


def _in_models(run: Finished) -> float:
    return sum(part.seconds for part in run.parts)


def _differing(one: bytes, other: bytes | None) -> list[tuple[bytes, bytes]]:
    sides = (one, one if other is None else other)
    lines = zip_longest(*(side.splitlines(keepends=True) for side in sides), fillvalue=b"")
    return [(a, b) for a, b in lines if a != b]


def _around_difference(one: bytes, other: bytes) -> tuple[str, str]:
    same = next(index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    start = max(0, same - _SHOWN // 2)
    a, b = (line[start:][:_SHOWN].decode(errors="replace").rstrip() for line in (one, other))
    return a, b
