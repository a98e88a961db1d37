"""The four models of the frozen project, each with a function that draws a feed."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

WORDS = 2048


def _model(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        # Few distinct values keep the archive small.
        values = (rng.integers(-7, 8, shape) / 41).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    for node in model.graph.node:
        node.name = f"{node.op_type}_{node.output[0]}"
    return model


def lookup():
    """A lookup written as a one-hot product, on which a rewrite wins on any processor."""
    text = """lookup (int64[batch, 128] ids) => (float[batch, 128, 16] y) <int64[1] last = {2}> {
        column = Unsqueeze(ids, last)
        same = Equal(column, words)
        hot = Cast<to = 1>(same)
        y = MatMul(hot, table)
    }"""
    model = _model(text, table=(WORDS, 16))
    model.graph.initializer.append(numpy_helper.from_array(np.arange(WORDS), "words"))
    return model


def mlp():
    text = """mlp (float[batch, 128] x) => (float[batch, 128] y) {
        product = MatMul(x, first)
        shifted = Add(product, bias)
        hidden = Relu(shifted)
        y = MatMul(hidden, second)
    }"""
    return _model(text, first=(128, 128), bias=(128,), second=(128, 128))


def cnn():
    text = """cnn (float[batch, 32, 12, 12] x) => (float[batch, 32, 12, 12] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, weight, bias)
    }"""
    return _model(text, weight=(32, 32, 3, 3), bias=(32,))


def encoder():
    """Masked attention, pooled to its first token: no padded position reaches the output."""
    text = """encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, 16] y)
    <float one = {1}, float low = {-3.4e38}, float root = {2}, int64 zero = {0},
     int64[2] middle = {1, 2}, int64[4] split = {0, 0, 4, 4}, int64[3] joined = {0, 0, 16}> {
        x = Gather(table, ids)
        real = Cast<to = 1>(mask)
        gaps = Sub(one, real)
        wide = Unsqueeze(gaps, middle)
        bias = Mul(wide, low)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        q_split = Reshape(q, split)
        k_split = Reshape(k, split)
        v_split = Reshape(v, split)
        q_heads = Transpose<perm = [0, 2, 1, 3]>(q_split)
        k_heads = Transpose<perm = [0, 2, 3, 1]>(k_split)
        v_heads = Transpose<perm = [0, 2, 1, 3]>(v_split)
        products = MatMul(q_heads, k_heads)
        scores = Div(products, root)
        masked = Add(scores, bias)
        weights = Softmax<axis = -1>(masked)
        heads = MatMul(weights, v_heads)
        tokens = Transpose<perm = [0, 2, 1, 3]>(heads)
        mixed = Reshape(tokens, joined)
        hidden = Add(x, mixed)
        y = Gather<axis = 1>(hidden, zero)
    }"""
    return _model(text, table=(50, 16), wq=(16, 16), wk=(16, 16), wv=(16, 16))


def _floats(rng, *shape):
    return (rng.integers(-8, 9, shape) / 4).astype(np.float32)


def _padded(rng, batch):
    mask = np.arange(96) < rng.integers(4, 24, (batch, 1))
    return {"ids": rng.integers(1, 50, mask.shape) * mask, "mask": mask.astype(np.int64)}


MODELS = {"lookup": lookup, "mlp": mlp, "cnn": cnn, "encoder": encoder}
FEEDS = {
    "lookup": lambda rng, batch: {"ids": rng.integers(0, WORDS, (batch, 128))},
    "mlp": lambda rng, batch: {"x": _floats(rng, 8 * batch, 128)},
    "cnn": lambda rng, batch: {"x": _floats(rng, batch, 32, 12, 12)},
    "encoder": _padded,
}
