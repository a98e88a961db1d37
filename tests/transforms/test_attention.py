"""Attention is recognized in every spelling, and stays right wherever the original runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.builder.child.observer import collect
from autotune.plugins.contracts import RewriteContract
from autotune.plugins.contracts.rewrite import Example
from autotune.transforms.attention.fuse import FORMS, fuse_attention
from autotune.transforms.quantization.stage import quantize
from autotune.transforms.registry import STAGED
from tests.transforms.attention_nets import Spelling, encoder, feed
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
    run,
)

DYNAMO = Spelling(scale="split", mask="where", nan_guard=True)
SPELLINGS = {
    "bert": Spelling(),
    "dynamo": DYNAMO,
    "vision": replace(DYNAMO, mask="zeros"),
    "infinite mask": replace(DYNAMO, floor=-np.inf),
    "cross": replace(DYNAMO, cross=True),
    "t5": Spelling(scale="none", relative_bias=True),
    "keras": Spelling(scale="queries", floor=-1e9, einsum=True),
    "tensorflow": Spelling(mask="subtract", floor=-1e9),
    "masked_fill": Spelling(mask="fill", relative_bias=True),
    "mild fill": Spelling(mask="fill", floor=-1e3, normalized=False),
    "one head": Spelling(single_head=True),
    "grouped": replace(DYNAMO, shared_heads=2),
    "grouped with bias": Spelling(shared_heads=2, relative_bias=True),
    "multi-query": Spelling(shared_heads=1, mask="none"),
}


def fused(original: onnx.ModelProto, form: str = "auto") -> ir.Model:
    model = normalized(original)
    assert len(fuse_attention(model, {"form": form}).sites) == 2
    assert_normal_form(original, model)
    return model


def example(how: Spelling) -> Example:
    return encoder(how), [feed(how, 1, 1), feed(how, 3, 5)]


@pytest.mark.parametrize("name", ["fuse_attention"])
class TestContract(RewriteContract):
    def matches(self, name: str) -> Iterator[Example]:
        return (example(SPELLINGS[each]) for each in ("bert", "vision", "grouped"))

    def near_misses(self, name: str) -> Iterator[Example]:
        return map(example, [Spelling(softmax_axis=2), Spelling(returns_weights=True)])


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_form_is_right_on_odd_inputs_too(name: str, form: str) -> None:
    how = SPELLINGS[name]
    original, keys = encoder(how), 3 + 2 * how.cross
    feeds = [
        feed(how, 3, 5),
        feed(how, 2, 3, [[0] * keys, [0, *[1] * (keys - 1)]]),
        # The mask broadcasts: over the batch, over the keys, and the batch over the mask.
        feed(how, 2, 3, [[1, *[0] * (keys - 1)]]),
        feed(how, 2, 3, [[1], [1]]),
        feed(how, 1, 3, [[1] * keys, [1, *[0] * (keys - 1)]]),
    ]
    if not how.einsum and how.shared_heads != 2:
        feeds += [feed(how, 0, 3), feed(how, 2, 0)]
    model = fused(original, form)
    assert_same_outputs(original, model, feeds, optimize=True)
    grouped = form == "multi_head" and how.shared_heads < 4
    kernel = {"standard": "Attention", "multi_head": "MultiHeadAttention"}.get(form, "Softmax")
    assert operators(model).count("Softmax" if grouped else kernel) == 2


def test_an_empty_mask_and_an_idle_guard_leave_the_flash_kernel_alone() -> None:
    model = fused(encoder(SPELLINGS["vision"]))
    kernels = [node for node in model.graph if node.op_type == "MultiHeadAttention"]
    assert [len(node.inputs) for node in kernels] == [3, 3]
    assert not {"Where", "ThresholdedRelu", "Transpose", "If"} & set(operators(model))
    # Of each layer's four biases, those of the keys and the values are gone.
    assert operators(model).count("Add") == 2 * 3


def test_layers_share_one_mask_and_shared_heads_are_not_copied() -> None:
    assert operators(fused(encoder(DYNAMO))).count("Equal") == 1
    assert "Expand" not in operators(fused(encoder(SPELLINGS["grouped"]), "plain"))


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("mask", ["none", "where"])
def test_a_guard_still_zeroes_the_rows_whose_scores_are_nan(form: str, mask: str) -> None:
    how = replace(DYNAMO, mask=mask, cross=True, normalized=False)
    original, inputs = encoder(how), dict(feed(how, 2, 3))
    inputs["x"][0, 1] = np.nan
    # The residual sum would hide what attention made of that row.
    first_sum = next(n for n in original.graph.node if n.op_type == "Add" and "x" in n.input)
    original.graph.output[0].name = first_sum.input[0]
    model = normalized(original)
    assert fuse_attention(model, {"form": form}).sites
    assert np.isfinite(run(original.SerializeToString(), [inputs])[0][0]).all()
    assert_same_outputs(original, model, [inputs])


@pytest.mark.parametrize("form", FORMS[1:3])
def test_scores_below_a_mild_fill_take_the_original_operators(form: str) -> None:
    how = SPELLINGS["mild fill"]
    original, inputs = encoder(how), dict(feed(how, 3, 3))
    inputs["x"] *= 100
    assert_same_outputs(original, fused(original, form), [inputs], limit=1e-3)


def test_a_model_that_opset_23_would_change_keeps_its_opset() -> None:
    original = encoder(Spelling())
    original.graph.node.append(onnx.helper.make_node("Unsqueeze", ["y", "last"], ["signal"]))
    original.graph.node.append(onnx.helper.make_node("DFT", ["signal"], ["z"], axis=1))
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), "last"))
    original.graph.output[0].name = "z"
    model = fused(original)
    assert model.opset_imports[""] == 18 and "MultiHeadAttention" in operators(model)
    assert_same_outputs(original, model, [feed(Spelling(), 2, 4)])


def test_it_follows_skip_masked_keys() -> None:
    original = encoder(Spelling())
    model = normalized(original)
    assert STAGED["skip_masked_keys"](model, {}).sites
    assert len(fuse_attention(model, {}).sites) == 2
    assert_same_outputs(original, model, [feed(Spelling(), 2, 4, [[1, 1, 0, 0], [1, 0, 0, 0]])])


@pytest.mark.parametrize("mode", ["dynamic", "static_qdq", "static_operators", "weight_only"])
def test_every_projection_can_still_be_quantized(mode: str) -> None:
    original, feeds = encoder(DYNAMO), [feed(DYNAMO, 3, 5)]
    model = fused(original)
    settings = {"mode": mode, "min_size": 0, "bits": 8}
    outcome = quantize(model, settings, {}, collect(model, feeds, "minmax", 1))
    assert len(outcome.sites) == 8 and operators(model).count("Attention") == 2
    assert_same_outputs(original, model, feeds, limit=0.1, optimize=True)
