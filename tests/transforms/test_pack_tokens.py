"""Packing tokens is right for any mask, leaves out the padding, and keeps samples apart."""

import numpy as np
import onnx_ir as ir
import pytest

from autotune.commands.inspect import inspect
from autotune.space.arguments import from_stored, padding_arguments, to_stored
from autotune.spec import Spec
from autotune.transforms.padding.registry import TRANSFORMS as PADDING
from tests.nets import FLOAT
from tests.support import save, save_feeds
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
    run,
    serialized,
)
from tests.transforms.padded_nets import MASKS, WIDTH, Text, feeds, text_model
from tests.transforms.test_padding import LEAKING, PROVED, assert_right, random_layer

PACK = {"masks": {"mask": []}}
RAGGED = [[1] * count + [0] * (9 - count) for count in (4, 9, 1, 6)]
# Beside a short row: left padding, an empty row, holes, and other values than 0 and 1.
ODD_ROWS = [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 0, 0], [0, 1, 1, 0, 0]]
ODD_VALUES = [[1, 2, 0, 0], [1, 0, 0, 0], [2, 1, 0, 0], [1, 1, -1, 0]]
ANY_MASK = feeds(*MASKS, RAGGED, ODD_ROWS, [[1, 1, 1]] * 2)


def packed(original, settings=PACK):
    model = normalized(original)
    outcome = PADDING["pack_tokens"](model, settings)
    assert outcome.declined == ""
    return model, outcome


def rows(model, sites, feed):
    """Run the model, and count the rows that each of these products computes."""
    probe = model.clone()
    probe.graph.outputs.clear()
    probe.graph.outputs.extend(node.outputs[0] for node in probe.graph if node.name in sites)
    return {y[..., 0].size for y in run(serialized(probe), [feed])[0]}


def flat_block(n, x, bias):
    """A layer whose products take the batch and the length as one axis, as GPT-2's do."""
    x = n.attention(n.norm(x), bias)
    shape = n.op("Concat", n.op("Shape", x, end=2), n.ints(WIDTH), axis=0)
    flat = n.op("Reshape", x, n.ints(-1, WIDTH))
    flat = n.op("Gemm", flat, n.matrix(WIDTH, WIDTH), n.const(n.normal(WIDTH)))
    return n.op("Reshape", flat, shape)


def merged_heads(n):
    """Attention on [batch * heads, length, size], whose mask is laid out in the same way."""
    x = n.norm(n.embed())
    shape = n.op("Concat", n.ints(-1), n.op("Shape", x, start=1, end=2), n.ints(4), axis=0)
    heads = (n.op("Reshape", n.dense(x, WIDTH, WIDTH), n.ints(0, 0, 3, 4)) for _ in range(3))
    q, k, v = (n.op("Reshape", n.op("Transpose", h, perm=[0, 2, 1, 3]), shape) for h in heads)
    bias = n.op("Flatten", n.op("Expand", n.bias(), n.ints(1, 3, 1, 1)), axis=2)
    scores = n.op("MatMul", q, n.op("Transpose", k, perm=[0, 2, 1]))
    weights = n.op("Softmax", n.op("Add", scores, n.op("Unsqueeze", bias, n.ints(1))), axis=-1)
    split = n.op("Concat", n.op("Shape", x, end=1), n.ints(3, -1, 4), axis=0)
    y = n.op("Transpose", n.op("Reshape", n.op("MatMul", weights, v), split), perm=[0, 2, 1, 3])
    return n.mean(n.dense(n.op("Reshape", y, n.ints(0, 0, WIDTH)), WIDTH, WIDTH))


def sizes_of_the_first_attention(n):
    x = n.attention(first := n.norm(n.embed()), n.bias())
    weights = next(node.output[0] for node in n.nodes if node.op_type == "Softmax")
    batch, length = n.op("Shape", weights, end=1), n.op("Shape", first, start=1, end=2)
    shape = n.op("Concat", batch, length, n.ints(-1), axis=0)
    summed = n.op("CumSum", n.dense(x, WIDTH, WIDTH), n.scalar(1))
    return n.mean(n.dense(n.op("Reshape", summed, shape), WIDTH, WIDTH))


def around(n, middle):
    return n.mean(n.dense(middle(n.dense(n.embed(), WIDTH, WIDTH)), WIDTH, WIDTH))


def gated(n, x):
    return n.op("Mul", x, n.op("Sigmoid", n.op("Unsqueeze", n.mean(x), n.ints(1))))


# Each with the number of mixers that run one sample at a time.
PACKED = {
    **{name: (PROVED[name], 2) for name in ("lowest mask", "mask of -10000", "filled scores")},
    **{name: (PROVED[name], 2) for name in ("dynamo", "torchscript", "causal")},
    **{name: (PROVED[name], 0) for name in ("multi-head attention", "standard attention")},
    "flattened batch": (PROVED["flattened batch"], 0),
    "flat layers": (lambda n: n.pick(flat_block(n, flat_block(n, n.embed(), b := n.bias()), b)), 2),
    "sizes of the first attention": (sizes_of_the_first_attention, 2),
    "merged heads": (merged_heads, 1),
    "running sum": (lambda n: around(n, lambda x: n.op("CumSum", x, n.scalar(1))), 1),
    "gate from the mean": (lambda n: around(n, lambda x: gated(n, x)), 1),
    "convolution of zeros": (lambda n: around(n, lambda x: n.conv(n.zeroed(x), [1, 1])), 0),
}


@pytest.mark.parametrize("name", PACKED)
def test_only_real_tokens_are_computed_and_any_mask_is_right(name):
    body, loops = PACKED[name]
    original = text_model(body, opset=23 if name == "standard attention" else 18)
    model, outcome = packed(original)
    assert operators(model).count("Loop") == outcome.by_setting["attention"] == loops
    assert_right(original, model, ANY_MASK)
    assert rows(model, outcome.sites, feeds(RAGGED)[0]) == {20}


def test_attention_may_get_its_padding_back():
    original = text_model(PROVED["dynamo"])
    model, outcome = packed(original, PACK | {"attention": False})
    assert "Loop" not in operators(model)
    assert_right(original, model, ANY_MASK)
    assert rows(model, outcome.sites, feeds(RAGGED)[0]) == {20}


def test_weights_stay_in_the_main_graph_once():
    original = text_model(PROVED["lowest mask"])
    before, (model, outcome) = normalized(original), packed(original)

    def weights(graphs):
        values = (value for graph in graphs for value in graph.initializers.values())
        return sorted(v.name for v in values if v.dtype == ir.DataType.FLOAT and len(v.shape) == 2)

    assert weights(model.graphs()) == weights([model.graph]) == weights([before.graph])
    assert len(outcome.sites) == 6 and set(outcome.sites) <= {node.name for node in model.graph}


def test_rows_that_the_proof_does_not_cover_keep_their_length():
    model, outcome = packed(original := text_model(PROVED["mask of -10000"]))
    odd_rows, odd_values = feeds(ODD_ROWS, ODD_VALUES)
    assert_right(original, model, [odd_values])
    assert rows(model, outcome.sites, odd_rows) == {2 + 5 + 5 + 3 + 5}
    assert rows(model, outcome.sites, odd_values) == {2 + 1 + 4 + 3}


def test_a_run_with_little_padding_or_broadcast_inputs_is_not_packed():
    model, outcome = packed(original := text_model(PROVED["lowest mask"]))
    nearly_full, ragged = feeds([[1] * 20, [1] * 19 + [0]], RAGGED)
    one_mask = ragged | {"mask": ragged["mask"][:1]}
    one_column = ragged | {"mask": ragged["mask"][:, :1]}
    assert_right(original, model, [nearly_full, one_mask, one_column])
    assert rows(model, outcome.sites, nearly_full) == {40}
    assert rows(model, outcome.sites, one_mask) == {36}


def test_empty_inputs_still_run():
    model, _ = packed(original := text_model(lambda n: around(n, n.norm)))
    assert_same_outputs(original, model, feeds(*(np.ones(s, np.int64) for s in ((2, 0), (0, 3)))))


def test_a_position_that_is_read_is_kept():
    model, outcome = packed(original := text_model(lambda n: n.pick(n.encoder(n.bias()), 4)))
    assert_right(original, model, feeds(RAGGED, ODD_ROWS))
    assert rows(model, outcome.sites, feeds(RAGGED)[0]) == {5 + 9 + 5 + 6}


@pytest.mark.parametrize("attention", [False, True])
def test_a_nan_stays_in_its_sample(attention):
    net = Text()
    table = net.normal(51, WIDTH)
    table[50] = np.nan
    x = net.dense(net.op("Gather", net.const(table), "ids"), WIDTH, WIDTH)
    x = net.dense(net.attention(x, net.bias()), WIDTH, WIDTH)
    model, _ = packed(net.finish(net.mean(x)), PACK | {"attention": attention})
    for sample in range(4):
        (feed,) = feeds(RAGGED)
        feed["ids"][sample] = 50
        ((y,),) = run(serialized(model), [feed])
        assert np.isnan(y).any(axis=1).tolist() == [row == sample for row in range(4)]


def batch_mean(n, x):
    return n.op("Sub", x, n.op("ReduceMean", x, n.ints(0)))


def reversed_mask(n):
    flags = n.op("Flatten", n.op("Cast", "mask", to=FLOAT), axis=2)
    samples = n.op("Sub", n.op("ReduceMax", n.count(0)), n.count(0))
    starts = n.op("Mul", n.op("Unsqueeze", samples, n.ints(1)), n.size(1, "mask"))
    at = n.op("Add", n.op("Unsqueeze", n.count(1), n.ints(0)), starts)
    return n.total(n.op("Mul", n.dense(n.embed(), WIDTH, WIDTH), n.op("Gather", flags, at)))


def longest_mask(n):
    anywhere = n.op("ReduceMax", n.weight(), n.ints(0))
    return n.total(n.op("Mul", n.dense(n.embed(), WIDTH, WIDTH), anywhere))


MIXING = {
    "mean of the batch": lambda n: around(n, lambda x: batch_mean(n, x)),
    "running sum of samples": lambda n: around(n, lambda x: n.op("CumSum", x, n.scalar(0))),
    "softmax of samples": lambda n: around(n, lambda x: n.op("Softmax", x, axis=0)),
    "first sample": lambda n: around(n, lambda x: n.op("Add", x, n.op("Gather", x, n.ints(0)))),
    "mask of another sample": reversed_mask,
    "mask of the longest sample": longest_mask,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_graph_that_mixes_samples_can_be_trimmed_but_not_packed(name):
    original = text_model(MIXING[name])
    assert PADDING["trim_padding"](normalized(original), PACK).sites
    assert "each sample's padding" in PADDING["pack_tokens"](normalized(original), PACK).declined


@pytest.mark.parametrize("name", ["last position", "one unmasked layer", "large activations"])
def test_a_graph_that_leaks_padding_is_declined_at_the_node(name):
    op_type, body = LEAKING[name]
    outcome = PADDING["pack_tokens"](normalized(text_model(body)), PACK)
    assert not outcome.sites and f"{op_type} '{op_type}_" in outcome.declined


def test_samples_may_meet_once_they_are_pooled():
    model, _ = packed(original := text_model(lambda n: batch_mean(n, n.pick(n.encoder(n.bias())))))
    assert_right(original, model, feeds(RAGGED, ODD_ROWS))


def test_random_graphs_are_declined_or_stay_right():
    count = 0
    for seed in range(30):
        net = Text(seed=seed)
        x = net.zeroed(net.dense(net.embed(), WIDTH, WIDTH))
        for _ in range(3):
            x = random_layer(net, x)
        x = net.dense(x, WIDTH, WIDTH)
        original = net.finish([net.mean, net.pick][seed % 2](x))
        if PADDING["pack_tokens"](model := normalized(original), PACK).sites:
            count += 1
            assert_same_outputs(original, model, feeds(RAGGED, ODD_ROWS, [[1, 1]]))
    assert 5 < count < 25


def test_each_tower_is_packed_by_its_own_mask():
    net = Text()
    q, d = (net.mean(net.dense(net.embed(f"{p}ids"), WIDTH, 5), f"{p}mask") for p in ("q_", "d_"))
    scores = net.op("MatMul", q, net.op("Transpose", d))
    original = net.finish(scores, ["q_ids", "q_mask", "d_ids", "d_mask"])
    model, outcome = packed(original, {"masks": {"q_mask": [], "d_mask": []}})
    feed = feeds(MASKS[5], prefix="q_")[0] | feeds(RAGGED, prefix="d_")[0]
    assert_right(original, model, [feed])
    assert rows(model, outcome.sites, feed) == {5, 20}


@pytest.mark.parametrize("trimmed", [{}, {"mask": ["y"]}])
def test_an_output_keeps_its_real_rows_where_the_others_are_ignored(trimmed):
    original = text_model(lambda n: n.dense(n.encoder(n.bias()), WIDTH, WIDTH))
    assert "a row for each" in PADDING["pack_tokens"](normalized(original), PACK).declined
    model, _ = packed(original, {"masks": {"mask": ["y"]}, "trimmed": trimmed})
    assert_normal_form(original, model)
    for feed in feeds(MASKS[-1], RAGGED, ODD_ROWS, [[1, 1, 0]]):
        (((expected,),), ((actual,),)) = (
            run(each, [feed]) for each in (original.SerializeToString(), serialized(model))
        )
        real = feed["mask"] != 0
        assert actual.shape == expected.shape and np.isfinite(actual).all()
        np.testing.assert_allclose(actual[real], expected[real], atol=1e-4)
    assert actual[0, 2].any() != bool(trimmed)


def test_its_arguments_survive_storage():
    arguments = padding_arguments(["q"], ["q", "d"], {"y": "d"})
    assert arguments["pack_tokens"] == {"masks": {"q": [], "d": ["y"]}, "trimmed": {"q": []}}
    assert from_stored(to_stored(arguments)) == arguments


def test_it_is_offered_for_batches_padded_to_their_longest_row(tmp_path):
    inputs = save_feeds(feeds(*[RAGGED] * 4), tmp_path / "in")
    model = text_model(lambda n: n.mean(n.encoder(n.bias())))
    found = inspect(Spec(model=save(model, tmp_path), inputs=inputs, space=["fusion"]))
    offered = {knob.name for knob in found.knobs if knob.included}
    assert offered & PADDING.keys() == {"pack_tokens"} and "pack_tokens.attention" in offered
