"""Finalists that are right on every feed and wrong elsewhere, made by hand."""

import math
from contextlib import contextmanager

import numpy as np
import pytest

from autotune.builder.cache import Candidate
from autotune.builder.child.build_jobs import Built
from autotune.model.facts import ModelFile
from autotune.report.quality import quality
from autotune.space.recipe import Recipe
from tests.evaluate.test_evaluator import evaluating
from tests.later_cases import draw, masked, sensitive_phase, text_inputs, texts
from tests.nets import FLOAT, INT64, Net, tensor
from tests.support import save, save_feeds

pytestmark = pytest.mark.slow


@contextmanager
def checked(make, feeds, folder, lossy=False, **settings):
    """Check `make(True)` against `make(False)`, which the feeds cannot tell apart."""
    with evaluating(
        make(False), folder, inputs=save_feeds(feeds[:8], folder / "in"), **settings
    ) as evaluator:
        file = ModelFile.read(save(make(True), folder / "other"))
        candidate = Candidate(Recipe(lossy=lossy), Built(file), evaluator.builds.original().plan)
        check = evaluator.final_check(candidate)
        assert not evaluator.conditions.limits.violation(check.held_out)
        yield (
            check.violation(evaluator.conditions.limits),
            quality(evaluator.conditions, candidate, None, check),
        )


def test_a_second_finalist_is_judged_alike_without_running_the_reference_again(tmp_path):
    def scaled(factor):
        net = Net()
        net.op("Mul", "x", net.const(np.float32(factor)), out="y")
        return net.model([tensor("x", [4])], [tensor("y", [4])])

    feeds = [{"x": np.arange(4, dtype=np.float32) + index} for index in range(24)]
    with evaluating(scaled(1), tmp_path, inputs=save_feeds(feeds, tmp_path / "in")) as evaluator:
        original, checker = evaluator.builds.original(), evaluator.checker
        estimate = checker.final_check_seconds(0)
        assert evaluator.final_check(original).held_out.error == 0
        assert checker.final_check_seconds(0) < estimate
        checker.reference.run = None
        file = ModelFile.read(save(scaled(1.01), tmp_path / "other"))
        check = evaluator.final_check(Candidate(Recipe(), Built(file), original.plan))
    assert check.held_out.error == pytest.approx(0.01, rel=1e-3)
    assert len(check.seconds) == len(feeds)


def test_a_slow_models_search_feeds_are_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.evaluate.check._STEADY", math.inf)
    net = Net()
    net.op("Relu", "x", out="y")
    model = net.model([tensor("x", [4])], [tensor("y", [4])])
    feeds = [{"x": np.arange(4, dtype=np.float32) + index} for index in range(24)]
    with evaluating(model, tmp_path, inputs=save_feeds(feeds, tmp_path / "in")) as evaluator:
        reference, ran = evaluator.checker.reference, []
        run, reference.seconds_a_feed = reference.run, 1
        reference.run = lambda worker, feed, *rest: ran.append(feed) or run(worker, feed, *rest)
        check = evaluator.final_check(evaluator.builds.original())
    assert ran == [reference.feeds.typical, *reference.feeds.held_out]
    assert len(check.seconds) == len(feeds) and all(min(each) > 0 for each in check.seconds)


def square(wrong):
    net = Net()
    side = net.op("Shape", "x", start=1 - wrong, end=2 - wrong)
    net.op("Mul", "x", net.op("Cast", side, to=FLOAT), out="y")
    return net.model([tensor("x", ["n", "n"])], [tensor("y", ["n", "n"])])


def two_lengths(wrong):
    net = Net()
    ends = net.op("Shape", "q_ids" if wrong else "d_ids", start=1)
    parts = [net.op("Mul", f"{side}_ids", f"{side}_mask") for side in "qd"]
    parts[1] = net.op("Slice", parts[1], net.ints(0), ends, net.ints(1))
    net.op("Add", *(net.op("ReduceSum", part, net.ints(1)) for part in parts), out="y")
    return net.model(text_inputs("q_", "d_"), [tensor("y", ["batch", 1], INT64)])


def skips_short_texts(wrong):
    net = Net()
    rows, weight = masked(net, net.op("Gather", net.const(net.normal(1000, 8)), "ids"), "mask")
    total, count = (net.op("ReduceSum", each, net.ints(1)) for each in (rows, weight))
    net.op("Div", total, net.op("Max", count, net.const(3 if wrong else 1)), out="y")
    return net.model(text_inputs(""), [tensor("y", ["batch", 1, 8])])


def mixes_samples(wrong):
    net = Net()
    nothing = net.op("Mul", net.op("ReduceMean", "x", axes=[0] if wrong else [1]), net.const(1e-30))
    net.op("Add", "x", nothing, out="y")
    return net.model([tensor("x", ["batch", 32])], [tensor("y", ["batch", 32])])


def one_pass_variance(wrong):
    net = Net()
    mean = net.op("ReduceMean", "x", axes=[1])
    x = "x" if wrong else net.op("Sub", "x", mean)
    squares = net.op("ReduceMean", net.op("Mul", x, x), axes=[1])
    net.op("Sub", squares, net.op("Mul", mean, mean) if wrong else net.const(0), out="y")
    return net.model([tensor("x", [1, 64])], [tensor("y", [1, 1])])


def floats(*shape):
    return draw(lambda source, _: {"x": source.normal(*shape)})


PAIRS = draw(lambda source, _: texts(source, [30], "q_", 32) | texts(source, [19], "d_", 32))


@pytest.mark.parametrize(
    ("make", "feeds", "words"),
    [
        (square, floats(8, 8), "resized to x="),
        (two_lengths, PAIRS, "resized to"),
        (skips_short_texts, draw(lambda s, i: texts(s, [128])), "'mask' shortened to 1"),
        (mixes_samples, floats(1, 32), "whose other samples hold NaN"),
        (one_pass_variance, floats(1, 64), "offset by"),
    ],
)
def test_a_stress_input_puts_the_finalist_out(tmp_path, make, feeds, words):
    with checked(make, feeds, tmp_path) as (breach, _):
        assert words in breach


def test_extreme_values_are_a_caveat_of_a_lossy_finalist(tmp_path):
    with checked(one_pass_variance, floats(1, 64), tmp_path, lossy=True) as (breach, found):
        assert not breach and "far beyond the feeds" in found.assumptions[0]


def test_free_axes_that_could_not_be_varied_leave_it_provisional(tmp_path):
    def make(other):
        net = Net()
        net.op(
            "Abs" if other else "Relu", net.op("Exp", net.op("Reshape", "x", net.ints(7))), out="y"
        )
        return net.model([tensor("x", ["n"])], [tensor("y", [7])])

    with checked(make, floats(7), tmp_path) as (breach, found):
        assert (breach, found.status) == ("", "provisional")
        assert found.doubts == ("it has free axes, and could be checked at one size only",)


def drifting(names, growth=1.0002):
    def make(wrong):
        net = Net()
        kept = net.op("Mul", names[0], net.const(growth if wrong else 1))
        net.op("Add", kept, net.op("Abs", "x"), out=names[1])
        net.op("Neg", names[1], out="y")
        ports = (
            [tensor(name, [1, 16]) for name in own] for own in (("x", names[0]), ("y", names[1]))
        )
        return net.model(*ports)

    return make, draw(lambda s, _: {"x": s.normal(1, 16), names[0]: s.normal(1, 16)})


def test_an_error_that_adds_up_in_the_state_puts_the_finalist_out(tmp_path):
    with checked(*drifting(("h", "h_out")), tmp_path) as (breach, found):
        assert "on its own state" in breach and found.state.steps >= 500


def test_outputs_too_large_to_keep_are_still_compared_at_the_last_step(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.evaluate.long_run._KEPT_BYTES", 1)
    with checked(*drifting(("h", "h_out")), tmp_path) as (breach, _):
        assert "on its own state" in breach


def test_state_that_is_only_guessed_leaves_it_provisional(tmp_path):
    with checked(*drifting(("b", "q")), tmp_path) as (breach, found):
        assert not breach and "--state q=b" in found.doubts[0]
    with checked(*drifting(("b", "q")), tmp_path, state="q=b") as (breach, _):
        assert "on its own state" in breach


def with_second_pair(names, grows=False):
    """Add the pair `r=c`, which does not drift, to a model whose `y` does not show its state."""

    def make(wrong):
        net = Net()
        kept = net.op("Mul", names[0], net.const(1.0002 if wrong else 1))
        net.op("Add", kept, net.op("Abs", "x"), out=names[1])
        net.op("ReduceSum", "x", out="y")
        if grows:
            net.op("Concat", "c", net.op("ReduceMax", "x"), axis=1, out="r")
        else:
            net.op("Neg", "c", out="r")
        old, new = ("old", "new") if grows else (4, 4)
        return net.model(
            [tensor("x", [1, 16]), tensor(names[0], [1, 16]), tensor("c", [1, old])],
            [tensor(names[1], [1, 16]), tensor("r", [1, new]), tensor("y", [1, 1])],
        )

    shapes = {"x": 16, names[0]: 16, "c": 4}
    return make, draw(lambda s, _: {name: s.normal(1, size) for name, size in shapes.items()})


def test_a_guess_does_not_excuse_a_certain_pair(tmp_path):
    with checked(*with_second_pair(("h", "h_out")), tmp_path) as (breach, found):
        assert "on its own state" in breach and found.state.pairs == {"h_out": "h"}


def test_a_doubt_names_every_pair_and_a_command_that_takes_them(tmp_path):
    with checked(*with_second_pair(("b", "q")), tmp_path) as (breach, found):
        assert not breach and "`autotune tune`" in found.doubts[0]
        assert "--state q=b --state r=c" in found.doubts[0]
        assert "--state q= --state r=" in found.doubts[0]
        assert any("possible state from 'q' to 'x'" in each for each in found.unchecked)


def test_a_fixed_size_state_is_compared_beside_a_growing_cache(tmp_path):
    model = with_second_pair(("h", "h_out"), grows=True)
    with checked(*model, tmp_path, state="r=c") as (breach, found):
        assert "in 'h_out'" in breach and found.state.pairs == {"h_out": "h", "r": "c"}


def test_a_long_run_that_the_original_cannot_make_leaves_it_provisional(tmp_path):
    def make(other):
        net = Net()
        net.op("Concat", "past", "x", axis=1, out="present")
        row = net.op("Gather", net.const(net.normal(20, 1)), net.op("Shape", "past", start=1))
        net.op("Add" if other else "Sum", "x", row, out="y")
        return net.model(
            [tensor("x", [1, 1]), tensor("past", [1, "old"])],
            [tensor("y", [1, 1]), tensor("present", [1, "total"])],
        )

    feeds = draw(lambda s, i: {"x": s.normal(1, 1), "past": s.normal(1, 4 + i % 2)})
    with checked(make, feeds, tmp_path) as (breach, found):
        assert not breach and "of 64 steps: then the original fails" in found.doubts[0]


def test_labels_are_counted(tmp_path):
    def make(other):
        net = Net()
        net.op("Softmax", net.op("Add", "x", net.const(other)), out="y")
        return net.model([tensor("x", [3, 10])], [tensor("y", [3, 10])])

    with checked(make, floats(3, 10), tmp_path) as (_, found):
        assert [*map(str, found.agreement)] == ["12 of 12 labels the same"]


def test_the_default_session_is_not_blamed_for_amplified_rounding(tmp_path):
    case = sensitive_phase()
    with evaluating(
        case.model, tmp_path, inputs=save_feeds(case.feeds[:4], tmp_path / "in")
    ) as evaluator:
        assert not evaluator.conditions.baseline.fault
        assert (
            evaluator.conditions.amplification.op_type,
            len(evaluator.conditions.amplification.kept),
        ) == ("Sin", 7)


def test_rounding_is_followed_from_integer_inputs_and_through_a_second_amplifier(tmp_path):
    net = Net()
    x = net.op("Transpose", net.op("Gather", net.const(net.normal(50, 64)), "ids"), perm=[0, 2, 1])
    for _ in range(2):
        x = net.op("Conv", x, net.const(net.normal(64, 64, 3, scale=0.1)), pads=[1, 1])
        x = net.op("BatchNormalization", x, *(net.const([v] * 64) for v in (1.3, 0.2, 0.1, 0.7)))
        x = net.op("Sin", net.op("Mul", x, net.const(1e6)))
    net.op("MatMul", x, net.matrix(40, 8), out="y")
    model = net.model([tensor("ids", [1, 40], INT64)], [tensor("y", [1, 64, 8])])
    with evaluating(model, tmp_path) as evaluator:
        assert not evaluator.conditions.baseline.fault
        assert evaluator.conditions.amplification.last == ("Sin_5", "Sin_9")


def test_a_default_session_that_is_wrong_after_the_amplifier_is_still_blamed(tmp_path):
    net = Net()
    x = net.op("Sin", net.op("Mul", "x", net.const(1e6)))
    x = net.op("Add", net.mlp(x), x)
    weights = net.const(net.normal(128)), net.const(net.normal(128, scale=0.1))
    net.op("LayerNormalization", x, *weights, axis=1, out="y")
    model = net.model([tensor("x", [1, 4, 128])], [tensor("y", [1, 4, 128])])
    rows = np.float32([1, 1e-7, 1, 1e-7]).reshape(1, 4, 1)
    feeds = draw(lambda source, _: {"x": source.normal(1, 4, 128) * rows})
    with evaluating(model, tmp_path, inputs=save_feeds(feeds[:4], tmp_path / "in")) as evaluator:
        assert evaluator.conditions.amplification.op_type == "Sin"
        assert evaluator.conditions.baseline.fault and not evaluator.checker.reference.optimized


def test_a_masked_output_passes_on_inputs_that_are_resized_apart_from_their_mask(tmp_path):
    def embeds(changed):
        net = Net()
        rows, _ = masked(net, net.op("Gather", net.const(net.normal(1000, 8)), "ids"), "mask")
        net.op("Relu", net.op("Relu", rows) if changed else rows, out="y")
        return net.model(text_inputs(""), [tensor("y", ["batch", "length", 8])])

    ones = np.ones((1, 12), np.int64)
    feeds = [{"ids": ones * index, "mask": ones} for index in range(8)]
    with checked(embeds, feeds, tmp_path, mask=["y=mask"]) as (violation, found):
        assert not violation
        assert "ids=3x12 mask=1x12" in found.other_shapes
    with checked(embeds, feeds, tmp_path / "padded", lossy=True, mask=["y=mask"]) as (_, found):
        assert any("padded positions of 'y'" in each for each in found.assumptions)
        assert any("larger than the feeds" in each for each in found.unchecked)
