"""Where a model's nodes run. Pure functions over what the runtime and the provider reported."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean, median

from autotune.measure.replies import Group, ProfiledRun
from autotune.targets.profile import Reasons
from autotune.targets.readback import CONTROL_FLOW, uncoloured
from autotune.targets.target import CPU, Target

NONE_GIVEN = "none given"
_NAMED_NODES = 5
# The runtime's own reason, for providers that take nodes one by one.
_RUNTIME_REASON = r"Force fallback to CPU execution for node: (?P<node>.*?) because .*"


@dataclass(frozen=True)
class Work:
    """A node as providers are offered it, with its multiply-adds, or else values, in one run."""

    name: str
    op_type: str
    amount: float
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    """The nodes of one operator that were left on the CPU for one reason."""

    op_type: str
    count: int
    share: float
    reason: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Partition:
    """Nodes that run on the target in one piece, by name and operator."""

    share: float
    nodes: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Placement:
    """Where a model ran. docs/targets.md describes each field."""

    target: str
    offload: float
    node_share: float
    partitions: int
    transfers: int = 0
    gap: tuple[Gap, ...] = ()
    host_seconds: float | None = None
    device_seconds: float | None = None
    emulator: str = ""
    transfers_counted: bool = True

    @classmethod
    def trivial(cls, target: Target) -> Placement:
        """Describe a session on the CPU alone: all on a CPU target, and none on another."""
        share = int(not target.offloads)
        return cls(target.name, share, share, share, emulator=target.emulator)

    def timed(self, run: ProfiledRun) -> Placement:
        """Split a run into the CPU's nodes and the rest, which includes transfers and waits."""
        on_cpu = (n for n in run.nodes if n.provider == CPU and n.op_type not in CONTROL_FLOW)
        host = sum(node.seconds for node in on_cpu)
        return replace(self, host_seconds=host, device_seconds=max(run.seconds - host, 0))

    def __str__(self) -> str:
        return (
            f"{percent(self.offload)} of the arithmetic and {percent(self.node_share)} of the "
            f"nodes on {self.target}, in {self.partitions} partition{'s' * (self.partitions != 1)} "
            f"with {self.transfers} transfer{'s' * (self.transfers != 1)} between nodes"
        )


def percent(share: float) -> str:
    """Write a share so that only all is 100% and only nothing is 0%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.0001), 0.9999):.2%}"


def place(
    target: Target,
    graph: Sequence[Work],
    groups: Sequence[Group],
    reasons: Mapping[str, str],
    original: float = math.inf,
) -> tuple[Placement, list[Partition]]:
    """Weigh the provider's choice of nodes by their arithmetic.

    Work beyond the `original` model's does not count as offloaded: adding some closes no gap.
    """
    left = [node for provider, nodes in groups if provider == CPU for node in nodes]
    taken = [nodes for provider, nodes in groups if provider != CPU]
    if target.profile.behind and all(name != target.profile.provider for name, _ in groups):
        taken = []  # All went to the provider behind it.
    weigh, on_cpu = _Weigher(graph), set(left)
    on_target = [n for n in graph if taken and (n.name, n.op_type) not in on_cpu]
    host, offloaded = sum(map(weigh, left)), sum(node.amount for node in on_target)
    offloaded = min(offloaded, max(original - host, 1))
    total = offloaded + host or 1.0
    pieces = taken if target.profile.compiles else _partitions(graph, set(on_target))
    count = sum(map(len, taken))
    placement = Placement(
        target=target.name,
        offload=offloaded / total if left else float(bool(taken)),
        node_share=count / (count + len(left) or 1),
        partitions=len(pieces) or int(bool(taken)),
        transfers=_transfers(graph, set(on_target)),
        gap=_gap(left, [weigh(node) / total for node in left], reasons),
        emulator=target.emulator,
    )
    return placement, [Partition(min(sum(map(weigh, n)) / total, 1), n) for n in pieces]


def read_reasons(where: Reasons, log: str, files: Iterable[bytes]) -> dict[str, str]:
    """Collect what was said of each node, word for word."""
    plain = uncoloured(log)
    patterns = filter(None, (_RUNTIME_REASON, where.log))
    matches = (match for pattern in patterns for match in re.finditer(pattern, plain))
    reasons = {match["node"].strip(): match[0].strip() for match in matches}
    for data in files:
        try:
            entries = json.loads(data)[where.entries]
            reasons |= {entry[where.node]: entry[where.reason] for entry in entries}
        except (ValueError, KeyError, TypeError):
            continue  # It is another of the provider's files.
    return reasons


class _Weigher:
    """Weighs a node by its name, or else, as for one that the provider added, by its kind."""

    def __init__(self, graph: Sequence[Work]) -> None:
        self._named = {node.name: node.amount for node in graph if node.name}
        self._kinds = defaultdict(list)
        for node in graph:
            self._kinds[node.op_type].append(node.amount)
        self._typical = median([node.amount for node in graph] or [1.0])

    def __call__(self, node: tuple[str, str]) -> float:
        name, op_type = node
        amount = self._named.get(name, self._named.get(re.sub(r"_token_\d+$", "", name)))
        return max(mean(self._kinds[op_type] or [self._typical]) if amount is None else amount, 1)


def _partitions(graph: Sequence[Work], inside: set[Work]) -> list[tuple[tuple[str, str], ...]]:
    """Group the target's nodes by how often their inputs moved between it and the CPU."""
    changes: dict[str, int] = {}
    partitions = defaultdict(list)
    for node in graph:
        count = max((changes.get(value, 0) for value in node.reads), default=0)
        count += count % 2 != (node in inside)  # Odd on the target, even on the CPU.
        changes.update(dict.fromkeys(node.writes, count))
        if node in inside:
            partitions[count].append((node.name, node.op_type))
    return [tuple(nodes) for nodes in partitions.values()]


def _transfers(graph: Sequence[Work], inside: set[Work]) -> int:
    side = {value: node in inside for node in graph for value in node.writes}
    return len({v for node in graph for v in node.reads if side.get(v) == (node not in inside)})


def _gap(
    left: Sequence[tuple[str, str]], shares: Sequence[float], reasons: Mapping[str, str]
) -> tuple[Gap, ...]:
    alike = defaultdict(list)
    for (name, op_type), share in zip(left, shares, strict=True):
        reason = reasons.get(name) or NONE_GIVEN
        # Reasons that differ only in the node's name are one, quoted for its first node.
        alike[op_type, reason.replace(name, "")].append((name, share, reason))
    gaps = [
        Gap(
            op_type=op_type,
            count=len(own),
            share=sum(share for _, share, _ in own),
            reason=own[0][2],
            nodes=tuple(name for name, _, _ in own[:_NAMED_NODES]),
        )
        for (op_type, _), own in alike.items()
    ]
    return tuple(sorted(gaps, key=lambda gap: (-gap.share, -gap.count)))
