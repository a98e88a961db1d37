"""Exporting a model of transformers with PyTorch's exporter, and checking what comes out."""

from __future__ import annotations

import inspect
import io
from pathlib import Path
from typing import Any

import numpy as np

from autotune.errors import InputError
from autotune.hub.child.feeds import preprocessor
from autotune.hub.child.samples import Sample
from autotune.hub.tasks import EMBEDDING, Task
from autotune.model.load import INLINE_LIMIT

# Of the largest value. A wrong export is off by far more, and rounding by far less.
_TOLERANCE = 1e-3


def export(folder: Path, task: Task, opset: int, trusted: bool, to: Path) -> None:
    """Write a float32 model whose batch and length are free, with Optimum's names for its ports."""
    import onnxruntime
    import torch
    import transformers

    preprocess = preprocessor(folder, task, trusted)
    model, loading = getattr(transformers, task.loader).from_pretrained(
        folder, trust_remote_code=trusted, local_files_only=True, output_loading_info=True
    )
    # Only the first output is exported, and the pooler has no part in it.
    unused = "pooler" if task.loader == "AutoModel" else None
    if lacking := [key for key in loading["missing_keys"] if unused not in key.split(".")]:
        raise InputError(f"The model was not trained for {task.name}: it lacks {min(lacking)}.")
    if task == EMBEDDING and model.config.is_encoder_decoder:
        model = model.get_encoder()
    model = model.float().eval()
    model.config.use_cache = False
    traced, other = (dict(preprocess(_made_up(task, count))) for count in (2, 3))
    names = [name for name in inspect.signature(model.forward).parameters if name in traced]

    class FirstOutput(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: list[Any]) -> Any:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    def tensors(arrays: dict[str, Any]) -> list[Any]:
        return [torch.as_tensor(arrays[name]) for name in names]

    axes = [
        {axis: ("batch_size", "sequence_length")[min(axis, 1)] for axis in differing}
        for differing in (
            np.flatnonzero(np.subtract(traced[name].shape, other[name].shape)).tolist()
            for name in names
        )
    ]
    to.parent.mkdir()
    torch.onnx.export(
        FirstOutput().eval(),
        (tensors(traced),),
        to,
        input_names=names,
        output_names=[task.output],
        opset_version=opset,
        dynamic_shapes=(axes,),
        external_data=sum(each.nbytes for each in model.parameters()) > INLINE_LIMIT,
        dynamo=True,
        verbose=False,
    )
    with torch.no_grad():
        expected = FirstOutput()(tensors(other)).numpy()
    session = onnxruntime.InferenceSession(to, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {port.name: other[port.name] for port in session.get_inputs()})
    if not (error := np.abs(found - expected).max() / np.abs(expected).max()) <= _TOLERANCE:
        raise InputError(
            f"The export differs from PyTorch by {error:.1e}, so it is not used. Export the model "
            "yourself into onnx/model.onnx in its folder, and give that file."
        )


def _made_up(task: Task, count: int) -> list[Sample]:
    """Samples of unequal length, which also differs with their count: such axes stay free."""
    if task.media == "text":
        return [("one more word " * (count + index),) for index in range(count)]
    random, files = np.random.default_rng(count), [io.BytesIO() for _ in range(count)]
    for file in files:
        if task.media == "image":
            from PIL import Image

            Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
                file, "PNG"
            )
        else:
            import soundfile

            soundfile.write(file, random.uniform(-1, 1, 8000 * count), 16000, format="WAV")
        file.seek(0)
    return [(file,) for file in files]
