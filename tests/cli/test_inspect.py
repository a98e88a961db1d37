"""What `inspect` measures, and how it shows a model with many ports."""

import re

from typer.testing import CliRunner

from autotune.cli.main import app
from autotune.commands import inspect as inspection
from autotune.study.budget import Costs
from tests.nets import Net, tensor
from tests.support import save


def test_a_large_decoder_is_shown_in_short_with_times_and_a_budget(tmp_path, monkeypatch):
    net, axes = Net(), ["batch", 4, "past", 8]
    names = [f"{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]
    for name in names:
        net.op("Relu", f"past.{name}", out=f"present.{name}")
    ports = ([tensor(f"{side}.{name}", axes) for name in names] for side in ("past", "present"))
    model = save(net.model(*ports), tmp_path)
    monkeypatch.setattr(inspection, "_QUICK_NODES", 50)
    text = CliRunner().invoke(app, ["inspect", str(model), "--threads", "1"]).stdout
    assert len(text.splitlines()) < 40
    assert re.search(r"past\.\*\.key \(30 alike\) +float32\[batch, 4, past, 8\]", text)
    assert re.search(r"One run +[\d.,]+ ms", text)
    assert re.search(r"100\.0% +[\d.,]+ ms +Relu +x60", text)
    assert re.search(r"--budget \d+m", text)
    assert "--full" in text


def test_the_budget_grows_with_every_cost():
    costs = {"read": 0.1, "load": 0.3, "run": 0.01, "feeds": 128}
    usual = Costs(**costs)
    assert usual.full <= 120
    for name in costs:
        larger = Costs(**costs | {name: 100 * costs[name]})
        assert larger.full > usual.full
