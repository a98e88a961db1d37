"""Whose time a profiled node is."""

import pytest

from autotune.kernels.layer_times import by_group
from autotune.measure.replies import NodeRun


def node(name, op_type, milliseconds):
    return NodeRun(name, op_type, "CPU", milliseconds / 1e3, (), ())


def test_a_layer_pays_for_the_nodes_that_replace_it_and_for_its_changes_of_layout():
    events = [
        node("ReorderInput", "ReorderInput", 1),
        node("a_out_nchwc", "Conv", 10),
        node("ReorderOutput", "ReorderOutput", 2),
        node("b_out/toom/Gather", "Gather", 3),
        node("b_out/toom/MatMul", "MatMul", 4),
        node("loop", "Loop", 50),
        node("head", "Reshape", 0),
    ]
    seconds = by_group(events, {"a_out": "a", "b_out": "b", "head": "rest"})
    assert seconds == pytest.approx({"a": 0.013, "b": 0.007, "rest": 0})
