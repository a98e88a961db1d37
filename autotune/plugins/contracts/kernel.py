"""The contract of every kernel: each variant computes what the stock node does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.model.case import Attribute, Case
from autotune.plugins.contracts.graphs import serialized, session
from autotune.transforms.base import Kernel
from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.normalize import normalize
from autotune.transforms.kernels.cases import OPERATORS, case_model
from autotune.transforms.kernels.layout import optimize_layout
from autotune.transforms.kernels.registry import KERNELS

LIMIT = 1e-4
# For each case that is wanted.
_DRAWS = 400


def random_case(rng: np.random.Generator) -> Case:
    def pick(*choices: int, count: int) -> tuple[int, ...]:
        return tuple(rng.choice(choices, count).tolist())

    op_type = str(rng.choice(["Conv", "Conv", "ConvTranspose", "MatMul", "Gemm"]))
    batch, channels, filters = *pick(1, 1, 2, 3, count=1), *pick(1, 2, 3, 4, 6, 16, count=2)
    if op_type == "MatMul":
        rows = pick(1, 2, 5, 8, count=int(rng.integers(3)))
        return Case(op_type, (*rows, channels), (channels, filters))
    if op_type == "Gemm":
        flipped = int(rng.integers(2))
        matrix = (filters, channels) if flipped else (channels, filters)
        scales = (("alpha", 0.5), ("beta", 2.0), ("transB", flipped))
        return Case(op_type, (batch, channels), matrix, scales, rng.random() < 0.6)
    rank = int(rng.integers(1, 3))
    taps = pick(1, 2, 3, 3, 4, 5, 7, 11, 16, count=rank)
    attributes: dict[str, Attribute] = {}
    if rng.random() < 0.2:
        taps = (1,) * rank
    strides = dilations = (1,) * rank
    if rng.random() < 0.5:
        strides = attributes["strides"] = pick(1, 2, 2, 3, 4, count=rank)
    padding = rng.random()
    if padding < 0.25:
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    elif padding < 0.8:
        attributes["pads"] = pick(0, 1, 1, 2, 5, count=2 * rank)
    if padding >= 0.25 and rng.random() < 0.4:
        dilations = attributes["dilations"] = pick(1, 2, 3, 6, count=rank)
    group = 2 if rng.random() < 0.1 else 1
    attributes["group"] = group
    sizes = [(k - 1) * d + int(rng.integers(1, 20)) for k, d in zip(taps, dilations, strict=True)]
    weight = (filters * group, channels, *taps)
    if op_type == "ConvTranspose":
        weight, sizes = (channels * group, filters, *taps), [n + 10 for n in sizes]
        attributes["output_padding"] = tuple(int(rng.integers(s)) for s in strides)
    shape = (batch, channels * group, *sizes)
    return Case(op_type, shape, weight, tuple(sorted(attributes.items())), rng.random() < 0.6)


def accepted(kernel: Kernel, count: int, seed: int) -> list[Case]:
    """Draw cases that the kernel accepts. One that needs special sizes gets its own smallest."""
    rng = np.random.default_rng(seed)
    drawn = (random_case(rng) for _ in range(_DRAWS * count))
    cases = [*itertools.islice((case for case in drawn if not kernel.decline(case)), count)]
    return cases or [kernel.ladder()[0]]


def channel_axis(case: Case) -> int:
    return len(case.input_shape) - 1 if case.op_type == "MatMul" else 1


def with_free_axes(case: Case, free: list[int]) -> ir.Model:
    model = case_model(case)
    sizes = [f"n{i}" if i in free else n for i, n in enumerate(case.input_shape)]
    model.graph.inputs[0].shape = ir.Shape(sizes)
    return model


def rewritten(model: ir.Model, kernel: Kernel, variant: str) -> bytes:
    model = ir.from_proto(ir.to_proto(model))
    normalize(model)
    for node in [node for node in model.graph.all_nodes() if node.op_type in OPERATORS]:
        kernel.replace(node, variant)
    optimize_layout(model)
    return ir.to_proto(model).SerializeToString()


class KernelContract:
    """Runs the kernel `name` on random shapes and attributes."""

    def pinned_variants(self, name: str) -> Sequence[str]:
        """List variants that users may set, though the kernel would not offer them."""
        return ()

    def check(
        self, model: ir.Model, name: str, case: Case, shapes: list[tuple[int, ...]], **more: Array
    ) -> None:
        """Compare every variant with the stock node, on inputs of these shapes."""
        kernel, reference = KERNELS[name], session(serialized(model), optimize=False)
        rng = np.random.default_rng(0)
        feeds = [{"x": rng.standard_normal(shape, np.float32), **more} for shape in shapes]
        for variant in (*kernel.variants(case), *self.pinned_variants(name)):
            candidate = session(rewritten(model, kernel, variant), optimize=True)
            for feed in feeds:
                where = f"{case.label}, variant {variant}, at {feed['x'].shape}"
                (expected,), (actual,) = reference.run(None, feed), candidate.run(None, feed)
                assert actual.shape == expected.shape, where
                assert np.linalg.norm(actual - expected) <= LIMIT * np.linalg.norm(expected), where

    def test_right_at_fixed_sizes(self, name: str) -> None:
        kernel = KERNELS[name]
        for case in accepted(kernel, 25, seed=1):
            self.check(case_model(case), name, case, [case.input_shape])

    def test_right_at_every_size_of_free_axes(self, name: str) -> None:
        kernel = KERNELS[name]
        rng = np.random.default_rng(2)
        for case in accepted(kernel, 25, seed=2):
            axes = range(len(case.input_shape))
            free = [i for i in axes if i != channel_axis(case) and rng.random() < 0.75]
            shapes = [
                tuple(n + more * (i in free) for i, n in enumerate(case.input_shape))
                for more in (0, 1, 2, 7)
            ]
            self.check(with_free_axes(case, free), name, case, shapes)

    def test_right_on_an_empty_batch(self, name: str) -> None:
        kernel = KERNELS[name]
        for case in accepted(kernel, 6, seed=8):
            if len(case.input_shape) > 1 and case.op_type != "ConvTranspose":
                self.check(with_free_axes(case, [0]), name, case, [(0, *case.input_shape[1:])])

    def test_right_with_no_shape_at_all(self, name: str) -> None:
        kernel = KERNELS[name]
        for case in accepted(kernel, 3, seed=3):
            model = case_model(case)
            model.graph.inputs[0].shape = None
            self.check(model, name, case, [case.input_shape])

    def test_right_from_an_old_opset(self, name: str) -> None:
        kernel = KERNELS[name]
        for case in accepted(kernel, 3, seed=4):
            model = case_model(case)
            model.opset_imports[""] = 11 if case.op_type == "Gemm" else 9
            self.check(model, name, case, [case.input_shape])

    @pytest.mark.parametrize("condition", [True, False])
    def test_right_inside_an_if(self, name: str, condition: bool) -> None:
        kernel = KERNELS[name]
        (case,) = accepted(kernel, 1, seed=5)
        proto = ir.to_proto(case_model(case))
        branches: dict[str, Any] = {}
        for branch in ("then_branch", "else_branch"):
            node = onnx.NodeProto()
            node.CopyFrom(proto.graph.node[0])
            node.output[0] = branch
            result = onnx.helper.make_tensor_value_info(branch, onnx.TensorProto.FLOAT, None)
            branches[branch] = onnx.helper.make_graph([node], branch, [], [result])
        proto.graph.node[0].CopyFrom(onnx.helper.make_node("If", ["c"], ["y"], **branches))
        proto.graph.input.append(onnx.helper.make_tensor_value_info("c", onnx.TensorProto.BOOL, []))
        self.check(ir.from_proto(proto), name, case, [case.input_shape], c=np.array(condition))

    def test_builds_valid_models_with_the_same_bytes(self, name: str) -> None:
        kernel = KERNELS[name]
        for case in accepted(kernel, 3, seed=6):
            model = case_model(case)
            model.graph.outputs[0].shape = ir.Shape([None] * len(case.input_shape))
            first, second = (rewritten(model, kernel, kernel.variants(case)[0]) for _ in range(2))
            assert first == second
            onnx.checker.check_model(first, full_check=True)

    def test_ladder_grows_and_is_accepted(self, name: str) -> None:
        kernel = KERNELS[name]
        ladder = kernel.ladder()
        sizes = [kernel.size(case) for case in ladder]
        assert sizes == sorted(set(sizes))
        assert all(
            not kernel.decline(case) and 1 <= len(kernel.variants(case)) <= 6 for case in ladder
        )
        self.check(case_model(ladder[0]), name, ladder[0], [ladder[0].input_shape])
