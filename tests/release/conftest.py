"""The project that release 0.1.0 left behind; make_fixtures.py says what is in it."""

import json
import tarfile
from importlib import metadata

import pytest

from tests.release.helpers import ARCHIVE, ORIGIN, optuna_study, run_json


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Unpack the project untouched, and work in it with its cache."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture(scope="session")
def machine():
    """This machine's processor and third-party versions, as a study names them."""
    targets = run_json("targets")
    tools = {name: metadata.version(name) for name in ("onnx", "onnx-ir", "onnxscript", "numpy")}
    return {
        "processor": targets["processor"],
        "toolchain": tools | {"onnxruntime": targets["runtime"]},
    }


@pytest.fixture
def as_if_made_here(project, machine):
    """Give a study this machine's paths, processor and tools. Autotune's version stays 0.1.0."""

    def rewrite(name):
        study = optuna_study(project / name)
        spec, identity = study.user_attrs["spec"], study.user_attrs["identity"]
        here = json.dumps(project.as_posix())[1:-1]
        study.set_user_attr("spec", json.loads(json.dumps(spec).replace(ORIGIN, here)))
        toolchain = identity["toolchain"] | machine["toolchain"]
        study.set_user_attr("identity", identity | machine | {"toolchain": toolchain})

    return rewrite
