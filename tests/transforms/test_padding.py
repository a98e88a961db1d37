"""The rewrites that skip padding are right for any mask, and offered only where they hold."""

import numpy as np
import onnx_ir as ir
import pytest

from autotune.commands.inspect import inspect
from autotune.model.facts import Port
from autotune.model.feeds import Feed
from autotune.model.padding import padding_masks, ragged_masks, trimmable_masks
from autotune.spec import Spec
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.registry import TRANSFORMS as PADDING
from tests.nets import FLOAT, tensor
from tests.support import save, save_feeds
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    run,
    serialized,
)
from tests.transforms.padded_nets import (
    BOOL,
    HEADS,
    INT32,
    LOWEST,
    MASKS,
    POSITIONS,
    RUNTIME,
    WIDTH,
    Text,
    feeds,
    text_model,
)

TRIM = {"masks": {"mask": []}}
ANY_MASK = feeds(*MASKS)
ODD_VALUES = feeds([[1, 2, 0, 0]], [[-1, 0, 0]], [[2, 1, 0], [1, -1, 0]])


def assert_right(original, model, inputs=ANY_MASK):
    # Nothing gives the types of the runtime's own operators here.
    if not any(node.domain for node in original.graph.node):
        assert_normal_form(original, model)
    expected = run(original.SerializeToString(), inputs)
    for optimize in (False, True):
        for (a,), (b,) in zip(expected, run(serialized(model), inputs, optimize), strict=True):
            peak = np.abs(a[np.isfinite(a)]).max(initial=1e-3)
            np.testing.assert_allclose(b, a, rtol=0, atol=1e-4 * peak, strict=True)


def lengths(model, tag, feed):
    """Run the model, and give the lengths to which the rewrite cut its tensors."""
    probe = model.clone()
    cuts = [n for n in probe.graph if n.op_type == "Slice" and f"/{tag}" in n.name]
    probe.graph.outputs.clear()
    for node in cuts:
        if any(f"/{tag}" not in reader.name for reader in node.outputs[0].consumers()):
            probe.graph.outputs.append(node.outputs[0])
    return [y.shape[-1 if y.ndim == 4 else 1] for y in run(serialized(probe), [feed])[0]]


def position_table(n):
    end = n.op("Shape", "ids", start=1)
    table = n.const(np.arange(POSITIONS)[None], np.int64)
    return n.op("Add", n.embed(), n.embed(n.op("Slice", table, n.ints(0), end, n.ints(1))))


def counted_positions(n):
    at = n.op("Mul", n.op("CumSum", "mask", n.scalar(1)), "mask")
    return n.op("Add", n.embed(), n.embed(at))


def flattened(n):
    rows = n.op("Reshape", n.embed(), n.ints(-1, WIDTH))
    rows = n.op("Gemm", rows, n.matrix(WIDTH, WIDTH), n.const(n.normal(WIDTH)))
    return n.op("Reshape", rows, n.op("Concat", n.op("Shape", "mask"), n.ints(-1), axis=0))


def masked_max(n, x, low):
    filled = n.op("Where", n.op("Cast", n.weight(), to=BOOL), x, n.const(low))
    return n.op("ReduceMax", filled, n.ints(1))


def packed_attention(n, low, scale=1.0):
    ids, mask = (n.op("Cast", name, to=INT32) for name in ("ids", "mask"))
    tables = (n.const(n.normal(rows, WIDTH)) for rows in (50, POSITIONS))
    gain, shift = n.const(np.full(WIDTH, scale)), n.const(n.normal(WIDTH))
    x = n.op("EmbedLayerNormalization", ids, "", *tables, "", gain, shift, domain=RUNTIME)
    n.nodes[-1].output.append("unread")
    weights = n.matrix(WIDTH, 3 * WIDTH), n.const(n.normal(3 * WIDTH))
    y = n.op("Attention", x, *weights, mask, num_heads=HEADS, mask_filter_value=low, domain=RUNTIME)
    return n.pick(n.op("SkipLayerNormalization", y, x, gain, shift, domain=RUNTIME))


def multi_head_attention(n, mask):
    x = n.norm(n.embed())
    parts = [n.dense(x, WIDTH, WIDTH) for _ in range(3)]
    parts += ["", n.op("Cast", "mask", to=INT32)] if mask else []
    y = n.op("MultiHeadAttention", *parts, num_heads=HEADS, domain=RUNTIME)
    return n.mean(y)


def standard_attention(n):
    x, keep = n.embed(), n.keep("causal")
    parts = [n.dense(x, WIDTH, WIDTH) for _ in range(3)]
    return n.mean(n.op("Attention", *parts, keep, q_num_heads=HEADS, kv_num_heads=HEADS))


def length(n):
    return n.op("Cast", n.size(1), to=FLOAT)


def both_ends(n):
    keep = n.keep("plain")
    return n.op("And", keep, n.op("Transpose", keep, perm=[0, 1, 3, 2]))


PROVED = {
    "lowest mask": lambda n: n.pick(n.encoder(n.bias())),
    "mask of -10000": lambda n: n.pick(n.encoder(n.bias(-1e4))),
    "mask of -1e9 on large activations": lambda n: n.mean(n.encoder(n.bias(-1e9), scale=10)),
    "filled scores": lambda n: n.pick(n.encoder(n.keep("plain"), fill=-1e4)),
    "dynamo": lambda n: n.pick(n.encoder(n.bias(form="dynamo"), nan_guard=True)),
    "torchscript": lambda n: n.pick(n.encoder(n.bias(-np.inf, "torchscript"), nan_guard=True)),
    "causal": lambda n: n.mean(n.encoder(n.bias(form="causal"))),
    "packed attention": lambda n: packed_attention(n, -1e4),
    "multi-head attention": lambda n: multi_head_attention(n, mask=True),
    "standard attention": standard_attention,
    "table of positions": lambda n: n.mean(position_table(n)),
    "counted positions": lambda n: n.mean(counted_positions(n)),
    "flattened batch": lambda n: n.mean(flattened(n)),
    "masked maximum": lambda n: masked_max(n, n.norm(n.embed()), -1e9),
    "sum as a product": lambda n: n.op("Einsum", n.embed(), n.weight(), equation="bld,ble->bde"),
    "convolution of zeros": lambda n: n.mean(n.conv(n.zeroed(n.embed()), [1, 1])),
    "causal convolution": lambda n: n.mean(n.conv(n.embed(), [2, 0])),
    "forward recurrence": lambda n: n.mean(n.recur(n.embed(), "forward")),
}
# Each with the operator that is to blame.
LEAKING = {
    "plain mean": ("ReduceMean", lambda n: n.op("ReduceMean", n.zeroed(n.embed()), n.ints(1))),
    "plain sum": ("ReduceSum", lambda n: n.op("Add", n.total(n.embed()), n.mean(n.embed()))),
    "bias after the mask": ("ReduceSum", lambda n: n.total(n.dense(n.zeroed(n.embed()), 12, 12))),
    "maximum with zeros": (
        "ReduceMax",
        lambda n: n.op("ReduceMax", n.zeroed(n.embed()), n.ints(1)),
    ),
    "mild fill": ("ReduceMax", lambda n: masked_max(n, n.embed(scale=1e4), -100)),
    "last position": ("Gather", lambda n: n.pick(n.encoder(n.bias()), -1)),
    "divided by the length": ("Div", lambda n: n.op("Div", n.mean(n.embed()), length(n))),
    "relative position": (
        "Div",
        lambda n: n.mean(
            n.op("Unsqueeze", n.op("Div", n.op("Cast", n.count(1), to=FLOAT), length(n)), n.ints(1))
        ),
    ),
    "counted from the end": (
        "CumSum",
        lambda n: n.mean(n.op("CumSum", n.embed(), n.scalar(1), reverse=1)),
    ),
    "reversed": (
        "Slice",
        lambda n: n.mean(n.op("Slice", n.embed(), *map(n.ints, (-1, -(2**62), 1, -1)))),
    ),
    "convolution": ("Conv", lambda n: n.mean(n.conv(n.embed(), [1, 1]))),
    "two convolutions": (
        "Conv",
        lambda n: n.mean(n.conv(n.conv(n.zeroed(n.embed()), [1, 1]), [1, 1])),
    ),
    "backward recurrence": ("RNN", lambda n: n.mean(n.recur(n.embed(), "reverse"))),
    "one unmasked layer": ("Softmax", lambda n: n.mean(n.attention(n.encoder(n.bias()), ""))),
    "unmasked fused layer": ("MultiHeadAttention", lambda n: multi_head_attention(n, mask=False)),
    "mask of -3": ("Softmax", lambda n: n.pick(n.encoder(n.bias(-3)))),
    "large activations": ("Softmax", lambda n: n.pick(n.encoder(n.bias(-1e4), scale=100))),
    "large fused activations": ("Attention", lambda n: packed_attention(n, -1e4, scale=300)),
    "masked queries": (
        "Softmax",
        lambda n: n.op("ReduceMax", n.pick(n.encoder(both_ends(n), fill=LOWEST), 0), n.ints(1)),
    ),
    "normalized over positions": (
        "LayerNormalization",
        lambda n: n.pick(n.op("LayerNormalization", n.zeroed(n.embed()), n.const([1]), axis=1)),
    ),
    "unknown operator": ("Hardmax", lambda n: n.mean(n.op("Hardmax", n.embed(), axis=1))),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_proved_cut_acts_and_is_right_for_any_mask(name):
    original = text_model(PROVED[name], opset=23 if name == "standard attention" else 18)
    model = normalized(original)
    assert PADDING["trim_padding"](model, TRIM).declined == ""
    assert_right(original, model)
    assert lengths(model, "trimmed", ANY_MASK[-1]) == [22, 22]


@pytest.mark.parametrize("name", LEAKING)
def test_a_graph_that_leaks_padding_is_declined_at_the_node(name):
    op_type, body = LEAKING[name]
    outcome = PADDING["trim_padding"](normalized(text_model(body)), TRIM)
    assert not outcome.sites
    assert f"{op_type} '{op_type}_" in outcome.declined


def test_a_subgraph_that_reads_the_sequence_is_declined():
    net, inner = Text(), Text("inner_")
    branch = inner.graph([], [tensor(inner.total(net.embed()), None)])
    test = net.op("Greater", net.size(0), net.scalar(1))
    y = net.op("If", test, then_branch=branch, else_branch=branch)
    model = normalized(net.finish(net.op("Add", y, net.mean(net.embed()))))
    assert "If 'If_" in PADDING["trim_padding"](model, TRIM).declined


def random_layer(n, x):
    layers = [
        lambda: n.zeroed(x),
        lambda: n.op("Relu", x),
        lambda: n.op("MatMul", x, n.matrix(WIDTH, WIDTH)),
        lambda: n.dense(x, WIDTH, WIDTH),
        lambda: n.norm(x),
        lambda: n.conv(x, [[1, 1], [2, 0], [0, 2]][n.rng.integers(3)]),
        lambda: n.op("CumSum", x, n.scalar(1), reverse=int(n.rng.integers(2))),
        lambda: n.op("Softmax", x, axis=int(n.rng.integers(3))),
        lambda: n.op("Add", x, n.op("Unsqueeze", n.total(x), n.ints(1))),
        lambda: n.attention(x, n.bias(n.rng.choice([-5, -1e4, LOWEST]))),
    ]
    return layers[n.rng.integers(len(layers))]()


def test_random_graphs_are_declined_or_stay_right():
    trimmed = 0
    for seed in range(60):
        net = Text(seed=seed)
        x = net.zeroed(net.embed())
        for _ in range(3):
            x = random_layer(net, x)
        ends = [net.mean, net.pick, net.total, lambda x, n=net: n.op("ReduceMax", x, n.ints(1))]
        original = net.finish(ends[seed % 4](x))
        if PADDING["trim_padding"](model := normalized(original), TRIM).sites:
            trimmed += 1
            assert_same_outputs(original, model, ANY_MASK)
    assert 10 < trimmed < 50


@pytest.mark.parametrize("name", ["mask of -10000", "dynamo", "flattened batch"])
def test_masks_may_hold_other_values(name):
    model = normalized(original := text_model(PROVED[name]))
    PADDING["trim_padding"](model, TRIM)
    assert_right(original, model, ODD_VALUES)


def test_an_empty_sequence_still_runs():
    model = normalized(original := text_model(lambda n: n.mean(n.embed())))
    assert PADDING["trim_padding"](model, TRIM).sites
    assert_same_outputs(original, model, feeds(*(np.ones(s, np.int64) for s in ((2, 0), (0, 3)))))


def test_a_position_that_is_read_is_kept():
    model = normalized(original := text_model(lambda n: n.pick(n.encoder(n.bias()), 4)))
    PADDING["trim_padding"](model, TRIM)
    assert_right(original, model, ANY_MASK[2:6])
    assert lengths(model, "trimmed", ANY_MASK[2]) == [5, 5]


def test_inputs_that_differ_in_size_are_not_cut():
    model = normalized(original := text_model(lambda n: n.mean(n.embed())))
    PADDING["trim_padding"](model, TRIM)
    feed = ANY_MASK[2] | {"mask": np.array([[1]])}
    assert_right(original, model, [feed])
    assert lengths(model, "trimmed", feed) == [9, 1]


def two_towers():
    net = Text()
    towers = (net.mean(net.norm(net.embed(f"{p}ids")), f"{p}mask") for p in ("q_", "d_"))
    return net.finish(net.op("Mul", *towers), ["q_ids", "q_mask", "d_ids", "d_mask"])


def test_each_mask_is_cut_to_its_own_length():
    model = normalized(original := two_towers())
    settings = {"masks": {"q_mask": [], "d_mask": []}}
    assert len(PADDING["trim_padding"](model, settings).sites) == 2
    queries, documents = (feeds(*MASKS[2:5], [[0] * 9], [[1] * 9], prefix=p) for p in ("q_", "d_"))
    assert_right(original, model, [q | d for q in queries for d in documents])
    assert lengths(model, "trimmed", queries[2] | documents[0]) == [3, 3, 1, 1]
    # One query against three documents, which the towers only combine at the end.
    query, (documents,) = queries[1], feeds(MASKS[-1], prefix="d_")
    assert lengths(model, "trimmed", query | documents) == [2, 2, 22, 22]


def test_a_recipe_that_names_one_mask_cuts_only_its_inputs():
    model = normalized(original := two_towers())
    PADDING["trim_padding"](model, {"mask": "d_mask", "ignored": "[]"})
    (query,), (document,) = feeds(MASKS[4], prefix="q_"), feeds(MASKS[2], prefix="d_")
    assert_right(original, model, [query | document])
    assert lengths(model, "trimmed", query | document) == [1, 1]


@pytest.mark.parametrize(
    "settings", [{"masks": {"mask": ["y"]}}, {"mask": "mask", "ignored": ["y"]}]
)
def test_padded_rows_become_zeros_only_where_they_are_ignored(settings):
    original = text_model(lambda n: n.encoder(n.bias()))
    model, feed = normalized(original), ANY_MASK[5:6]
    assert "a row for each" in PADDING["trim_padding"](model, TRIM).declined
    PADDING["trim_padding"](model, settings)
    assert_normal_form(original, model)
    ((expected,),), ((actual,),) = (
        run(original.SerializeToString(), feed),
        run(serialized(model), feed),
    )
    np.testing.assert_allclose(actual[:, :3], expected[:, :3], atol=1e-5)
    assert actual.shape == expected.shape and not actual[:, 3:].any()


@pytest.mark.parametrize(
    "bias",
    [
        lambda n: n.bias(),
        lambda n: n.bias(-1e4),
        lambda n: n.bias(-2000, "causal"),
        # Real keys lie above -9000 and padded ones below it, but too little to be hidden.
        lambda n: n.op("Add", n.bias(-4), n.const(-8998)),
    ],
)
def test_skipping_keys_is_right_for_any_mask(bias):
    model = normalized(original := text_model(lambda n: n.encoder(bias(n))))
    assert len(PADDING["skip_masked_keys"](model, {}).sites) == 2
    assert_normal_form(original, model)
    for optimize in (False, True):
        assert_same_outputs(original, model, ANY_MASK + ODD_VALUES, 2e-3, optimize)


@pytest.mark.parametrize("low", [LOWEST, -1e4, -2000])
def test_masked_keys_are_skipped(low):
    model = normalized(text_model(lambda n: n.encoder(n.bias(low))))
    PADDING["skip_masked_keys"](model, {})
    assert set(lengths(model, "unmasked", ANY_MASK[-1])) == {22}


def test_keys_stay_where_scores_may_make_up_for_the_mask():
    model = normalized(text_model(lambda n: n.encoder(n.bias(-1e4), scale=100)))
    assert "may make up for its mask of -10000" in PADDING["skip_masked_keys"](model, {}).declined


def test_bounds_hold_for_every_value():
    model = normalized(text_model(lambda n: n.encoder(n.bias(-1e4), scale=3)))
    values = [y for node in model.graph for y in node.outputs if y.dtype == ir.DataType.FLOAT]
    bounds = list(map(Bounds().magnitude, values))
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)
    (results,) = run(serialized(model), ANY_MASK[-1:])
    assert all(np.abs(y).max() <= most * 1.0001 for y, most in zip(results, bounds, strict=True))
    assert np.isfinite(bounds).sum() > 30


def test_masks_are_found_where_few_feeds_are_padded():
    full = {"a": [[1, 1, 1]], "b": [[1, 1], [1, 1]], "segments": [[0, 1, 1]], "ids": [[1, 7, 2]]}
    padded = {"a": [[1, 0, 0]], "b": [[1, 1], [1, 0]], "segments": [[0, 1, 0]], "ids": [[1, 0, 0]]}
    given = [Feed("", {k: np.array(v) for k, v in f.items()}) for f in (full, full, full, padded)]
    ports = [Port(name, "int64", ("n", "m")) for name in full]
    assert padding_masks(ports, given) == ("a", "b")
    assert trimmable_masks(ports, given) == ("a",)
    assert ragged_masks(ports, given) == ("b",)
    assert ragged_masks(ports, given[:1] * 9 + given) == ()


@pytest.mark.parametrize(
    ("position", "last", "offered"),
    [(0, 0, {"trim_padding", "skip_masked_keys"}), (-1, 0, {"skip_masked_keys"}), (0, 1, set())],
)
def test_they_need_padded_feeds_and_a_mask_that_holds(tmp_path, position, last, offered):
    inputs = save_feeds(feeds(*[[[1, 1, last]]] * 4), tmp_path / "in")
    model = text_model(lambda n: n.op("Add", n.pick(x := n.encoder(n.bias()), position), n.mean(x)))
    found = inspect(Spec(model=save(model, tmp_path), inputs=inputs, space=["fusion"]))
    assert {knob.name for knob in found.knobs if knob.included} & PADDING.keys() == offered
