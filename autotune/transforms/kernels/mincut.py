"""Divide items into two sides so that the fewest groups are split."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

Residual = dict[Hashable, dict[Hashable, float]]


def smallest_side(
    groups: Iterable[Iterable[Hashable]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """Give the smallest set around `source`, without `sink`, that splits the fewest groups.

    Each group becomes one edge of capacity 1 that all paths between its members cross
    (Lawler's reduction of a hypergraph cut to a maximum flow).
    """
    residual: Residual = defaultdict(lambda: defaultdict(float))
    items = {source}
    for group in groups:
        entrance, way_out = object(), object()
        residual[entrance][way_out] = 1
        for item in group:
            items.add(item)
            residual[item][entrance] = residual[way_out][item] = math.inf
    while sink in (parents := _reach(residual, source, sink)):
        item = sink
        while item != source:
            residual[parents[item]][item] -= 1
            residual[item][parents[item]] += 1
            item = parents[item]
    return items & parents.keys()


def _reach(residual: Residual, source: Hashable, sink: Hashable) -> dict[Hashable, Hashable]:
    parents = {source: source}
    queue = deque([source])
    while queue and sink not in parents:
        item = queue.popleft()
        for neighbour, capacity in residual[item].items():
            if capacity > 0 and neighbour not in parents:
                parents[neighbour] = item
                queue.append(neighbour)
    return parents
