"""Telling a model that has to be exported from an ONNX file, and gathering what either needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autotune.errors import InputError, quoted
from autotune.hub.fetch import fetch, fetch_repository, is_repository
from autotune.hub.layout import folder_of
from autotune.hub.sample_files import data_set
from autotune.hub.tasks import CONFIG
from autotune.spec import Spec


def exports(address: str, local: Path) -> bool:
    """Tell whether the user named a repository or a model's folder, not an ONNX file."""
    return is_repository(address) or (local / CONFIG).is_file()


def from_samples(spec: Spec, address: str, say: Callable[[str], None]) -> Mapping[str, Any]:
    """Give the settings that stand for a model of the hub's kind and its raw samples."""
    from autotune.hub.prepare import prepare

    if spec.samples is None:
        command = quoted(["autotune", "tune", address, "--samples", "texts.txt"])
        raise InputError(
            f"{address} is a whole model folder, which is exported with your raw samples: "
            f"{command}. For an ONNX file in it, name that, as in hf://OWNER/REPO/FILE.onnx."
        )
    if spec.inputs or spec.dataset:
        raise InputError("Give either --samples (raw) or --inputs or --dataset (arrays).")
    folder: Path | None
    if address.startswith("hf:/"):
        data_set(spec.samples)  # A mistyped name should not cost a download.
    if is_repository(address):
        folder = model = fetch_repository(address, code=spec.trust_remote_code)
    elif address.startswith("hf:/"):
        folder = folder_of(model := fetch(address, side_files=True))
    elif (model := spec.model).exists():
        folder = model if model.is_dir() else folder_of(model)
    else:
        raise InputError(f"{address} does not exist. A model on the hub is hf://OWNER/REPO.")
    if folder is None:
        raise InputError(
            f"--samples needs the model's preprocessor, and {address} is not a model.onnx beside "
            f"a {CONFIG}. Take the feeds from your program: autotune record -- python app.py"
        )
    export = spec.config.document.get("export") if spec.config else None
    opset = (export or {}).get("opset_version")
    return prepare(spec.model_copy(update={"model": model}), folder, opset, say)
