"""report.html, for every kind of result and in a real browser."""

import html
import random
import re
import time
from dataclasses import replace

import pytest

from autotune.objective.objective import Objective
from autotune.report.html.geometry import Axis
from autotune.report.html.page import render_page
from autotune.report.schema import Report
from autotune.targets.placement import Gap, Placement
from tests.browser import chromium

HOSTILE = "<img src=x onerror=\"document.title='run'\"></title><script>alert(1)</script>"
CPU = Placement("cpu", 1, 1, 1)
NPU = Placement("npu", 1, 1, 1, host_seconds=0.001, device_seconds=0.9, emulator="the emulator")
SAME = {"estimate": 1, "low": 1, "high": 1}
FASTER = {"estimate": 2.5, "low": 2.4, "high": 2.6}


def rows(count, objectives=("latency",)):
    draw = random.Random(0)
    for number in range(count):
        wrong = number % 4 == 3
        yield {
            "trial": number,
            "status": "rejected" if wrong else "measured",
            "origin": "tpe",
            "gains": {} if wrong else {name: draw.uniform(0.7, 2.9) for name in objectives},
            "error": 0.02 if wrong else draw.choice([0, 1e-7, 3e-5]),
            "offload": draw.random(),
            "reason": f"reason {number} of its own" if wrong else "",
            "knobs": {f"knob_{index}": index for index in range(number % 12)},
        }


def confirmation(gain=FASTER):
    ratio = gain["estimate"]
    return {
        "trial": 1,
        "knobs": {"fuse": True},
        "process_pairs": 6,
        "gain": gain,
        "amounts": {"latency": [{"shape": "x=1x8", "baseline": 0.005, "candidate": 0.005 / ratio}]},
        "gains": [gain["low"], ratio, gain["high"]] * 2,
        "pairs": [[(0.005 + n / 1e4, 0.005 / ratio) for n in range(8)]] * 6,
    }


def report(name="latency", gain=FASTER, **fields):
    spot = {"name": "Conv", "op_type": "Conv", "nodes": 2, "share": 0.8, "seconds": 0.004}
    return Report.model_validate(
        {
            "verdict": "improved",
            "summary": "The summary.",
            "speedup": gain or None,
            "objective": {"name": name, **gain},
            "objectives": [{"name": name, **gain}],
            "criterion": "sum",
            "quality": {
                "status": "verified",
                "caveats": [],
                "limit": 1e-3,
                "error": 2e-6,
                "losses": [],
                "ignored": [],
                "score": None,
                "other_shapes": [],
                "search_feeds": 12,
                "held_out_feeds": 24,
            },
            "placement": CPU,
            "baseline_placement": CPU,
            "advice": ["Resume the study."],
            "stop_reasons": ["budget"],
            "changes": [{"knob": "fuse", "value": True, "sites": 2, "worth": 1.8, "why": "Why."}],
            "confirmation": confirmation(),
            "front": [],
            "disqualified": [],
            "baseline_fault": "",
            "trials": {"measured": 15, "rejected": 5},
            "history": [*rows(20, [name])],
            "worth": {"fuse": 1.9, "threads": 1.07},
            "importance": {"fuse": 0.9, "threads": 0.1},
            "untried": [{"knob": "strassen", "reason": "no node fits"}],
            "hotspots": {"before": [spot], "after": [spot | {"seconds": 0.001}]},
            "holds": ["model", "inputs"],
            "model": "model.onnx",
            "model_sha256": "a" * 64,
            "champion_sha256": "b" * 64,
            "processor": "A processor",
            "threads": 1,
            "toolchain": {"onnxruntime": "1.0"},
            "notices": [],
            "seconds": 60,
        }
        | fields
    )


def tie():
    close = confirmation({"estimate": 1.01, "low": 0.99, "high": 1.03})
    return report(gain=SAME, verdict="tie", changes=[], confirmation=close)


def two_objectives():
    gains = [{"name": name, **FASTER} for name in ("latency", "size")]
    front = [{"trial": number, "gains": {}, "knobs": {}} for number in (1, 2)]
    return report(objectives=gains, history=[*rows(20, ["latency", "size"])], front=front)


def troubled(text):
    """Put a text into every place that a model or a provider can write to."""
    gap = Gap(text, 7, 0.4, text, (text,))
    spot = {"name": text, "op_type": text, "nodes": 1, "share": 1, "seconds": 0.001}
    return report(
        summary=text,
        model=text,
        placement=replace(NPU, offload=0.6, gap=(gap,)),
        baseline_placement=replace(NPU, offload=0.1, gap=(gap,)),
        divergence={"node": text, "op_type": text, "peak": 1e5, "text": text},
        failures=[{"reason": text, "trials": [3], "advice": text, "log": [text]}],
        changes=[{"knob": text, "value": text, "sites": 1, "worth": 2, "why": text}],
        precision={
            "mode": "dynamic",
            "quantized_nodes": 3,
            "ranking_seconds": 1,
            "notes": [text],
            "float_nodes": [{"node": text, "reason": text}],
        },
        hotspots={"before": [spot], "after": [spot]},
        history=[row | {"reason": text, "knobs": {text: text}} for row in rows(8)],
        disqualified=[{"trial": 2, "reason": text}],
        config={"name": "config.json", "unexpressed": [text]},
        notices=[text],
    )


def text_of(result):
    body = render_page(result).split("<body>")[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_the_verdict_comes_first_and_the_rest_in_order():
    assert re.findall(r'<(?:header|section) id="(\w+)"', render_page(report())) == [
        *("verdict", "quality", "load", "changes", "placement", "next", "bundle"),
        *("hotspots", "times", "progress", "error", "importance", "rejected", "untried"),
    ]
    assert '<details id="diagnostics">' in render_page(report())
    assert '<details id="diagnostics" open>' in render_page(tie())
    text = text_of(report())
    assert text.startswith("improved model.onnx on cpu, 1 thread 2.50x faster")
    for words in ("5 ms → 2 ms", "2.40x to 2.60x", "1.80x", "--leave-out"):
        assert words in text
    assert text.count("search figures, not the result") == 3


def test_a_tie_is_an_answer_and_claims_no_champion():
    text = text_of(tie())
    assert "Keep your model" in text and "This is an answer" in text and "not adopted" in text
    assert "What changed" not in text and "After" not in text


@pytest.mark.parametrize("verdict", ["tie", "unconfirmed", "corrected", "built", "failed"])
@pytest.mark.parametrize("trials", [0, 1, 4])
def test_every_verdict_reads_with_next_to_nothing(verdict, trials):
    bare = {"confirmation": None, "changes": [], "hotspots": {}, "worth": {}, "holds": []}
    history = [row | {"gains": {}, "error": None, "offload": None} for row in rows(trials)]
    text = text_of(
        report(gain={}, verdict=verdict, history=history, baseline_placement=None, **bare)
    )
    assert text.startswith(verdict) and "None" not in text.replace("run(None", "")
    assert ("from load import load" in text) == (verdict != "failed")
    assert ("No trial ran" in text) == (not trials)


@pytest.mark.parametrize("name", ["tail", "throughput", "size", "memory", "startup", "compile"])
def test_each_objective_has_its_own_words(name):
    amounts = {name: [{"shape": "", "baseline": 5e6, "candidate": 2e6}]}
    text = text_of(report(name, confirmation=confirmation() | {"amounts": amounts}))
    assert f"2.50x {Objective.named(name).better}" in text


def test_offload_is_shown_as_shares_and_an_emulator_has_no_times():
    gain = dict.fromkeys(SAME, 101)
    text = text_of(
        report(
            "offload",
            gain,
            speedup=None,
            placement=NPU,
            baseline_placement=replace(NPU, offload=0.25),
            confirmation=confirmation(gain),
            history=[row | {"gains": {"offload": 101}} for row in rows(3)],
            hotspots={},
            worth={},
        )
    )
    assert "25.00% → 100%" in text and "the emulator: not real times" in text
    assert not re.search(r"\dx\b", text) and "5 ms" not in text


def test_a_baseline_that_cannot_run_is_not_what_was_timed():
    result = report(gain={}, verdict="corrected", baseline_fault="died", baseline_placement=None)
    text = text_of(result)
    assert "Default CPU session" in text and "no baseline to compare with" in text


def test_several_objectives_show_the_front():
    text = text_of(two_objectives())
    assert "The Pareto front" in text and "times smaller" in text


def test_a_thousand_trials_render_quickly_with_every_reason():
    result = report(history=[*rows(1000)])
    start = time.process_time()
    page = render_page(result)
    assert time.process_time() - start < 1
    assert all(row.reason in page for row in result.history) and len(page) < 500_000


@pytest.mark.parametrize("values", [[1], [0], [0.99, 1.02], [0, 999], [3e-7, 5e-3], [0.1 + 0.2, 1]])
def test_an_axis_holds_its_values(values):
    for axis in (Axis.linear(values), *([Axis.decades(values)] if all(values) else [])):
        assert all(0 <= axis.at(value) <= 100 for value in values) and len(axis.values) <= 8


def test_in_a_browser_it_loads_nothing_and_names_stay_text(tmp_path):
    results = {"usual": report(), "long": troubled("/layer.0" * 30), "hostile": troubled(HOSTILE)}
    with chromium() as browser:
        page, requests, complaints = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.set_viewport_size({"width": 360, "height": 740})
        for name, result in results.items():
            path = tmp_path / f"{name}.html"
            path.write_bytes(render_page(result).encode())
            page.goto(path.as_uri())
            assert (requests.pop(), requests, complaints) == (path.as_uri(), [], [])
            assert not page.is_visible("#hotspots")
            page.click("#diagnostics > summary")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("img, script").count() == 0 and HOSTILE in page.title()
        for section in ("verdict", "changes", "hotspots", "placement", "quality", "rejected"):
            assert HOSTILE in page.inner_text(f"#{section}")

        def paper(**media):
            page.emulate_media(**media)
            return page.evaluate("getComputedStyle(document.body).backgroundColor")

        assert paper(color_scheme="dark") != paper(media="print") == "rgb(255, 255, 255)"
        # Were markup ever to get through, the policy would still stop it.
        violated = """new Promise(done => {
            document.addEventListener("securitypolicyviolation", e => done(e.effectiveDirective));
            document.body.insertAdjacentHTML("beforeend", "<img src=usual.html>");
        })"""
        assert page.evaluate(violated) == "img-src"
