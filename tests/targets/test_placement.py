"""Placement as a pure function of what the runtime reported."""

import pytest

from autotune.builder.child.placement_jobs import arithmetic
from autotune.targets.placement import NONE_GIVEN, Work, percent, place
from autotune.targets.target import CPU, Target

GPU = Target.named("webgpu", {}, None)
RESIDUAL = [
    Work("a", "Conv", 60, ("x",), ("u",)),
    Work("b", "Odd", 10, ("u",), ("v",)),
    Work("c", "Add", 30, ("u", "v"), ("y",)),
]


def groups(left, graph=RESIDUAL):
    return [(CPU if n.name in left else "GPU", ((n.name, n.op_type),)) for n in graph]


def test_a_detour_splits_a_partition_that_a_skip_connection_joins():
    placement, partitions = place(GPU, RESIDUAL, groups("b"), {"b": "b is odd"})
    assert (placement.offload, placement.partitions, placement.transfers) == (0.9, 2, 2)
    assert [(gap.op_type, gap.share, gap.reason) for gap in placement.gap] == [
        ("Odd", 0.1, "b is odd")
    ]
    assert [partition.share for partition in partitions] == [0.6, 0.3]


def test_the_gap_is_ranked_and_invents_no_reason():
    placement, _ = place(GPU, RESIDUAL, groups("abc"), {})
    assert (placement.offload, placement.partitions) == (0, 0)
    assert [(gap.op_type, gap.reason) for gap in placement.gap] == [
        (op_type, NONE_GIVEN) for op_type in ("Conv", "Add", "Odd")
    ]


def test_a_node_that_the_provider_added_still_counts_against_a_full_offload():
    placement, _ = place(GPU, RESIDUAL, [*groups(""), (CPU, (("new", "Transpose"),))], {})
    assert placement.offload < 1
    assert (percent(1 - 1e-9), percent(1), percent(1e-9)) == ("99.99%", "100%", "0.01%")


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "count"),
    [
        ("Conv", [[1, 8, 4, 4], [6, 4, 3, 3], [6]], [[1, 6, 4, 4]], 96 * 36),
        ("ConvTranspose", [[1, 8, 4], [8, 6, 2]], [[1, 6, 8]], 32 * 12),
        ("MatMul", [[2, 3, 5], [5, 7]], [[2, 3, 7]], 210),
        ("Gemm", [[5, 3], [5, 7]], [[3, 7]], 105),
        ("Gather", [[1000, 8], [2]], [[2, 8]], 16),
        ("ReduceSum", [[4, 8]], [[4]], 32),
    ],
)
def test_arithmetic(op_type, inputs, outputs, count):
    assert arithmetic(op_type, inputs, outputs) == count


def test_adding_work_to_the_target_closes_no_gap():
    heavier = [*RESIDUAL, Work("d", "MatMul", 900, ("y",), ("z",))]
    assert place(GPU, heavier, groups("b", heavier), {}, original=100)[0].offload == 0.9
