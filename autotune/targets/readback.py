"""Reading back what the runtime did, since it silently accepts unknown settings."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from autotune.measure.replies import NodeRun
from autotune.targets.plan import Setting

VERBOSE = Setting("option", "log_severity_level", 0)
# The time of these is that of the nodes inside them, which have their own events.
CONTROL_FLOW = ("If", "Loop", "Scan")


@dataclass(frozen=True)
class Hotspot:
    """An operator type or a node, with its time in one profiled run, and its share of that run."""

    name: str
    op_type: str
    nodes: int
    share: float
    seconds: float


def acting_optimizers(log: str) -> tuple[str, ...]:
    """Name the optimizers that changed the graph, from the log of a `VERBOSE` session."""
    return tuple(dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified: 1", log)))


def hotspots(events: Sequence[NodeRun], *, by_operator: bool, runs: int) -> list[Hotspot]:
    """Rank operators or nodes by their time in the events of several runs."""
    calls: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event.op_type not in CONTROL_FLOW:
            calls[event.name, event.op_type].append(event.seconds)
    groups: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (name, op_type), seconds in calls.items():
        groups[op_type if by_operator else name, op_type].append(median(seconds) * len(seconds))
    total = sum(map(sum, groups.values())) or 1.0
    spots = [Hotspot(*k, len(t), sum(t) / total, sum(t) / runs) for k, t in groups.items()]
    return sorted(spots, key=lambda spot: -spot.share)


def plain_error(message: str) -> str:
    """Strip a runtime error of its source locations and C++ signatures."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(message.split()))
    text = re.sub(
        r"\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=[A-Za-z(])", "", text
    )
    return re.sub(r"Load model from .*? failed:\s*", "", text)[:500].rstrip(". ")


def uncoloured(log: str) -> str:
    """Strip a log of its terminal colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", log)


def error_lines(log: str, *, warnings: bool = True) -> tuple[str, ...]:
    """Pick the distinct errors of a log, or else its warnings, without colours and times."""
    lines = uncoloured(log).splitlines()
    errors = [line for line in lines if re.search(r"\[[EF]:|\berror\b|\bfailed\b", line, re.I)]
    chosen = [line for line in errors if "[I:" not in line] or [
        x for x in lines if warnings and "[W:" in x
    ]
    bare = (re.sub(r"^.*?\[[EFW]:onnxruntime[^\]]*\]", "", line).strip() for line in chosen)
    return tuple(dict.fromkeys(plain_error(line)[:300] for line in bare if line))[:6]
