"""`autotune validate` on pairs of models that autotune did not make."""

import numpy as np
import onnx
import pytest

import autotune
from tests.nets import INT64, WIDTH, Net, tensor
from tests.support import one_hot_feeds, one_hot_model, run_json, save, save_feeds


def lookup(scale=1.0, batch="n", output="y"):
    """Compute what `one_hot_model` does, many times faster."""
    net = Net()
    net.op("Gather", net.const(net.normal(2048, WIDTH) * scale), "ids", out=output)
    return net.model([tensor("ids", [batch, 64], INT64)], [tensor(output, [batch, 64, WIDTH])])


def dangling():
    model = lookup()
    model.graph.node[0].input[0] = "nowhere"
    return model


def only_right_at_batch_one():
    model = lookup()
    model.graph.node[0].output[0] = "rows"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "axis"))
    model.graph.node.append(onnx.helper.make_node("CumSum", ["rows", "axis"], ["y"]))
    return model


@pytest.fixture
def pair(tmp_path):
    inputs = save_feeds(one_hot_feeds(2), tmp_path / "in")
    return lambda first, second: (
        (save(first, tmp_path / "a"), save(second, tmp_path / "b")),
        ("--inputs", inputs, "--threads", 1),
    )


@pytest.mark.slow
def test_a_slower_model_is_not_wrong(pair):
    models, flags = pair(lookup(), one_hot_model())
    found = run_json("validate", *models, *flags)
    assert (found["verdict"], found["quality"]["status"]) == ("slower", "verified")
    assert found["speedup"]["low"] <= found["speedup"]["estimate"] <= found["speedup"]["high"] < 1


@pytest.mark.parametrize(
    ("candidate", "check", "cause"),
    [
        (dangling(), "structure", "nowhere"),
        (lookup(output="z"), "interface", "outputs are z, not y"),
        (lookup(batch=1), "interface", "--freeze-shapes"),
        (lookup(scale=1.01), "numerics", "error 0.01"),
        (only_right_at_batch_one(), "numerics", "resized"),
    ],
    ids=["dangling", "renamed", "frozen", "scaled", "other sizes"],
)
def test_a_wrong_model_is_never_timed(candidate, check, cause, pair):
    models, flags = pair(one_hot_model(), candidate)
    found = run_json("validate", *models, *flags, status=1)
    assert (found["verdict"], found["failed"], found["speedup"]) == ("wrong", check, None)
    assert cause in found["summary"]


def test_a_file_that_is_no_model_is_bad_input(tmp_path):
    (tmp_path / "empty.onnx").touch()
    with pytest.raises(autotune.InputError, match="is empty"):
        autotune.validate(save(lookup(), tmp_path), tmp_path / "empty.onnx")
