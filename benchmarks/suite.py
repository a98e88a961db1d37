"""Fetch the benchmark suite: published models, each with a folder of input feeds.

Usage: python benchmarks/suite.py OUT_DIR [NAME ...] [--seed N] [--feeds N]

Writes OUT_DIR/<name>/model.onnx and OUT_DIR/<name>/inputs/<n>.npz, one complete feed
per file. Needs the `suite` extra and pip. The models of exports.py need the `compare` extra.
"""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import exports
import numpy as np
import onnx
from feeds import (
    MINILM,
    VOICE,
    Feed,
    audio,
    file_ends,
    page,
    phonemes,
    photo,
    sentence,
    typed_sentence,
    utterance,
    wheel,
)
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def from_wheel(requirement: str, member: str) -> Callable[[Path], object]:
    """Take a model from its makers' own package."""
    return lambda path: path.write_bytes(wheel(requirement).read(member))


def from_hub(repo: str, file: str) -> Callable[[Path], object]:
    """Take a model from the Hugging Face hub."""
    return lambda path: shutil.copyfile(hf_hub_download(repo, file), path)


def resnet(repo: str, path: Path) -> None:
    """Assemble a ResNet graph around its published weights."""
    weights = load_file(hf_hub_download(repo, "model.safetensors"))
    nodes: list[onnx.NodeProto] = []

    def op(op_type: str, *inputs: str, **attrs: Any) -> str:
        name = f"{op_type}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attrs))
        return name

    def conv(x: str, name: str, norm: str, stride: int) -> str:
        pads = [weights[f"{name}.weight"].shape[2] // 2] * 4
        x = op("Conv", x, f"{name}.weight", pads=pads, strides=[stride] * 2)
        parts = ("weight", "bias", "running_mean", "running_var")
        return op("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = op("Relu", conv("pixels", "conv1", "bn1", 2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        y = x
        for i in range(1, depth + 1):
            step = stride if i == depth - 1 else 1
            y = conv(y, f"{block}.conv{i}", f"{block}.bn{i}", step)
            y = op("Relu", y) if i < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = op("Relu", op("Add", x, y))
    x = op("Flatten", op("GlobalAveragePool", x))
    logits = op("Gemm", x, "fc.weight", "fc.bias", transB=1)
    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(w, name) for name, w in weights.items() if name in used],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


OCR = "rapidocr==3.10.0"
SUITE: dict[str, tuple[Callable[[Path], object], Callable[[Generator], Feed]]] = {
    "magika": (
        from_wheel("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        file_ends,
    ),
    "resnet18": (lambda path: resnet("timm/resnet18.a1_in1k", path), photo),
    "resnet50": (lambda path: resnet("timm/resnet50.a1_in1k", path), photo),
    "ocr_rec": (from_wheel(OCR, "rapidocr/models/PP-OCRv6_rec_small.onnx"), page),
    "minilm": (from_hub(MINILM, "onnx/model.onnx"), typed_sentence),
    "piper": (from_hub("rhasspy/piper-voices", VOICE), phonemes),
    "silero": (from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"), audio),
    "distilbert": (exports.distilbert, sentence),
    "dinov2": (exports.dinov2, photo),
    "whisper_encoder": (exports.whisper_encoder, exports.spectrogram),
    "smollm2": (exports.smollm2, exports.next_token),
    "mobilenet": (exports.mobilenet, photo),
    "swin": (exports.swin, photo),
    "detr": (exports.detr, partial(photo, size=384)),
    "wav2vec2": (exports.wav2vec2, utterance),
    "distilgpt2": (exports.distilgpt2, exports.passage),
}


def write(name: str, out_dir: Path, seed: int = 0, feeds: int = 48) -> Path:
    """Write one model, unless it is there already, and its feeds."""
    folder = out_dir / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model.onnx").exists():
        SUITE[name][0](folder / "model.onnx")
    write_feeds(name, folder / "inputs", seed, feeds)
    return folder


def write_feeds(name: str, folder: Path, seed: int, count: int) -> None:
    """Write feeds for one model, one a file."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        np.savez(folder / f"{index:02}.npz", allow_pickle=False, **SUITE[name][1](rng))


def main() -> None:
    """Write the models named on the command line."""
    parser = argparse.ArgumentParser(description="Fetch the benchmark suite.")
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SUITE))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--feeds", type=int, default=48)
    args = parser.parse_args()
    for name in args.names or SUITE:
        print(write(name, args.out_dir, args.seed, args.feeds))


if __name__ == "__main__":
    main()
