"""A model whose operators are in the user's library: here, that of onnxruntime-extensions."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from tests.nets import WIDTH, tensor
from tests.providers import need
from tests.support import one_hot_model, save


@pytest.mark.slow
def test_the_library_goes_wherever_the_model_does(tmp_path):
    package = importlib.util.find_spec("onnxruntime_extensions")
    need(package, "onnxruntime-extensions")
    library = max(Path(package.origin).parent.glob("_extensions_pydll*"), key=os.path.getsize)
    model = one_hot_model()
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    model.graph.node.add(op_type="NegPos", domain="ai.onnx.contrib", input="y", output="np")
    model.graph.output[0].CopyFrom(tensor("p", ["batch", 64, WIDTH]))
    path, out = save(model, tmp_path), tmp_path / "out"

    with pytest.raises(autotune.InputError, match=r"ai.onnx.contrib.NegPos with --custom-ops"):
        autotune.tune(path, out=out)
    with pytest.raises(autotune.InputError, match=r"Cannot read the library .*nothing.so"):
        autotune.tune(path, out=out, custom_ops="nothing.so")
    settings = {"threads": 1, "trials": 1, "quality": "close", "runner": sys.executable}
    report = autotune.tune(path, out=out, custom_ops=library, **settings)
    assert report.verdict == "improved"

    moved = shutil.move(report.bundle, tmp_path / "moved")
    script = "import load, numpy; print(load.load().run(None, {'ids': [[1] * 64]})[0].min())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=moved).strip() == b"0.0"
    with pytest.raises(autotune.InputError, match=f"If you trust it, give .*{library.name}"):
        autotune.replay(moved)
