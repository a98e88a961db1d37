"""Every fault case gets its right result from a whole study, at `strict` and at `close`."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autotune
from tests.cases import CASES
from tests.support import load_champion, reference_session, write_case

pytestmark = pytest.mark.slow
LIMITS = {"strict": 1e-3, "close": 5e-2}
REFUSED = {
    "duplicate_node_names": r"same node name \(\w+\).* a name of its own",
    "opset_too_new": r"opset 99 .* stops at \d\d",
    "sequence_io": "The input 'parts' is a Sequence",
}


def flat(value):
    if isinstance(value, list):
        return np.array([[item[key] for key in sorted(item)] for item in value])
    return value


def agree(expected, actual, limit):
    for want, got in zip(map(flat, expected), map(flat, actual), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            want, got = want.astype(float), got.astype(float)
            assert np.linalg.norm(got - want) <= limit * np.linalg.norm(want)
        else:
            assert np.sum(got != want) <= (limit > 1e-3) * 0.04 * want.size


def operators(report):
    return [
        (node.domain, node.op_type)
        for node in onnx.load(report.bundle / "champion.onnx").graph.node
    ]


def knobs_tried(report):
    return {name for row in report.history for name in row.knobs}


def depthwise_cnn(report):
    assert report.speedup.estimate >= 1


def denormal_weights(report):
    known = knobs_tried(report) | {u.knob for u in report.untried if "search ended" in u.reason}
    assert any("denormal" in name for name in known)
    assert np.float32(1e-39) * np.float32(1) > 0  # It has not reached this process.


def blocked_layout_cnn(report):
    assert "com.microsoft.nchwc" not in dict(operators(report))


def layernorm_two_axes(report):
    assert (report.verdict, "'y'" in report.baseline_fault) == ("corrected", True)


def unmatched_attention(report):
    (left_out,) = (u for u in report.untried if u.knob == "transformer.attention")
    assert "search ended" not in left_out.reason
    assert "transformer.attention" not in [change.knob for change in report.changes]


def already_quantized(report):
    assert report.precision is None and "quantize" not in knobs_tried(report)
    assert report.history


def float16_model(report):
    assert report.quality.limit >= 1e-2


def initializers_as_inputs(report):
    with np.load(report.bundle / "perf_input.npz") as feed:
        assert feed.files == ["x"]
    (frozen,) = (u for u in report.untried if u.knob == "freeze_weights")
    assert "--allow" in frozen.reason


def token_ids(report):
    with np.load(report.bundle / "perf_input.npz") as feed:
        assert len(np.unique(feed["input_ids"])) > 20 and feed["input_ids"].max() < 500
        assert set(feed["segment_ids"].flat) == {0, 1}


def empty_kv_cache(report):
    assert report.quality.other_shapes


def random_noise(report):
    assert any("noise held fixed" in notice for notice in report.notices)
    assert not report.quality.ignored and report.quality.error < report.quality.limit
    assert all(row.status == "measured" for row in report.history if "quantize" not in row.knobs)
    assert ("", "RandomNormalLike") in operators(report)


@pytest.mark.parametrize("quality", LIMITS)
@pytest.mark.parametrize("name", CASES)
def test_case(tmp_path, name, quality):
    case, out = write_case(name, tmp_path / "m"), tmp_path / "out"
    if name == "token_ids":
        case["inputs"] = None
    settings = {"out": out, "threads": 1, "trials": 2, "quality": quality, "quiet": True}
    if name in REFUSED:
        with pytest.raises(autotune.InputError, match=REFUSED[name]):
            autotune.tune(**case, **settings)
        assert not out.exists()
        return
    if name == "layernorm_two_axes":
        settings["trials"] = 3
    report = autotune.tune(**case, **settings)

    assert report.verdict in ("improved", "tie") or name == "layernorm_two_axes"
    assert "crashed" not in report.trials
    if report.precision and report.precision.mode != "off":
        assert report.precision.quantized_nodes
    if check := globals().get(name):
        check(report)

    reference = reference_session(case["model"])
    feeds = CASES[name]().feeds or [dict(np.load(report.bundle / "perf_input.npz"))]
    feeds = [
        {k: a.astype(object) if a.dtype.kind == "U" else a for k, a in f.items()} for f in feeds
    ]
    expected = [reference.run(None, feed) for feed in feeds]
    shutil.rmtree(tmp_path / "m")
    champion = load_champion(report.bundle.rename(tmp_path / "moved"))
    for ports in (ort.InferenceSession.get_inputs, ort.InferenceSession.get_outputs):
        was, now = ([(p.name, p.type) for p in ports(s)] for s in (reference, champion))
        assert was == now
    for feed, outputs in zip(feeds, expected, strict=True):
        if name != "random_noise":
            agree(outputs, champion.run(None, feed), report.quality.limit)
    assert report.quality.limit <= max(LIMITS[quality], 1e-2) or name == "already_quantized"


def test_a_resume_notices_changed_external_weights(tmp_path):
    case, out = write_case("external_data", tmp_path / "m"), tmp_path / "out"
    first = autotune.tune(**case, out=out, threads=1, trials=1, space="flags")
    with (tmp_path / "m" / "weights.bin").open("r+b") as weights:
        weights.write(bytes(4))
    second = autotune.resume(out)
    assert "The model changed" in " ".join(second.notices)
    kept = json.loads((out / "bundle.1" / "report.json").read_text())
    assert kept["model_sha256"] == first.model_sha256 != second.model_sha256
