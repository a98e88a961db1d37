"""Fetch the benchmark suite: published models, each with a folder of input feeds.

Usage: python benchmarks/suite.py OUT_DIR [NAME ...] [--seed N] [--feeds N]

Writes OUT_DIR/<name>/model.onnx and OUT_DIR/<name>/inputs/<n>.npz, one complete feed
per file. Needs the `suite` extra and pip.
`distilbert` also needs torch, transformers and onnxscript, and is fetched only by name.
"""

from __future__ import annotations

import argparse
import io
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import load_file

Feed = dict[str, NDArray[Any]]
WORDS = re.findall(r"[A-Za-z]{2,12}", " ".join(topics.values()))
MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")


@cache
def wheel(requirement: str) -> zipfile.ZipFile:
    """Download one wheel without installing it."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*pip, requirement], check=True)
        return zipfile.ZipFile(io.BytesIO(next(Path(folder).iterdir()).read_bytes()))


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


def distilbert(path: Path) -> None:
    """Export the SST-2 sentiment classifier with free batch and length axes."""
    import torch
    from transformers import AutoModelForSequenceClassification

    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(repo).eval()
    names = ("input_ids", "attention_mask")
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    torch.onnx.export(
        model,
        kwargs={name: torch.ones(2, 64, dtype=torch.int64) for name in names},
        f=path,
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(names, axes),
        external_data=False,
        verbose=False,
    )


def text(rng: Generator, words: int) -> str:
    """Return a run of words from Python's manual."""
    start = rng.integers(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def photo(rng: Generator) -> Feed:
    """Return a normalized crop of one of scikit-image's photographs."""
    data = wheel("scikit-image").read(f"skimage/data/{rng.choice(PHOTOS)}")
    image = Image.open(io.BytesIO(data)).convert("RGB")
    side = int(min(image.size) * rng.uniform(0.6, 1))
    x, y = (int(rng.integers(n - side + 1)) for n in image.size)
    pixels = np.asarray(image.crop((x, y, x + side, y + side)).resize((224, 224))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"pixels": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")}


def page(rng: Generator, width: int = 320, height: int = 48) -> Feed:
    """Return an image of printed lines of text."""
    image = Image.new("RGB", (width, height), "white")
    for top in range(6, height - 30, 44):
        where = (int(rng.integers(4, 24)), top)
        font = ImageFont.load_default(26)
        ImageDraw.Draw(image).text(where, text(rng, width // 100), "black", font)
    pixels = np.asarray(image, np.float32) / 127.5 - 1
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


@cache
def sample_files() -> list[list[Path]]:
    """List files of Python's standard library, grouped by kind."""
    root = Path(sysconfig.get_path("stdlib"))
    kinds = ("*/*.py", "*/*.txt", "*/*.html", "*/*.pem", "*/*.so", "*/*.pyc")
    groups = ([p for p in sorted(root.glob(k)) if p.stat().st_size > 2048] for k in kinds)
    return [group for group in groups if group]


def file_ends(rng: Generator) -> Feed:
    """Return the first and last 1,024 bytes of a file."""
    group = sample_files()[rng.integers(len(sample_files()))]
    data = group[rng.integers(len(group))].read_bytes()
    ends = np.frombuffer(data[:1024] + data[-1024:], np.uint8)
    return {"bytes": ends[None].astype(np.int32)}


@cache
def vocabulary() -> dict[str, int]:
    """Load the vocabulary that MiniLM and DistilBERT share."""
    file = Path(hf_hub_download(MINILM, "tokenizer.json"))
    return dict(json.loads(file.read_text("utf-8"))["model"]["vocab"])


def sentence(rng: Generator) -> Feed:
    """Return the ids of a sentence's known words, padded to 64."""
    words = ["[CLS]", *text(rng, int(rng.integers(24, 60))).lower().split(), "[SEP]"]
    tokens = [vocabulary()[word] for word in words if word in vocabulary()]
    ids = np.array([[*tokens, *[0] * 64][:64]], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


def typed_sentence(rng: Generator) -> Feed:
    """Return a sentence with segment ids."""
    return sentence(rng) | {"token_type_ids": np.zeros((1, 64), np.int64)}


def phonemes(rng: Generator) -> Feed:
    """Return letters read as phonemes, with the model's noise scaled to zero."""
    config = Path(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json"))
    table = json.loads(config.read_text("utf-8"))["phoneme_id_map"]
    letters = [c for c in text(rng, 12).lower() if c in table][:20]
    ids = [n for letter in letters for n in (table[letter][0], 0)]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def audio(rng: Generator) -> Feed:
    """Return a made-up 36 ms of a noisy tone at 16 kHz."""
    tone = np.sin(np.arange(576) * rng.uniform(0.05, 0.4)) * rng.uniform(0, 0.5)
    return {
        "input": (tone + rng.normal(0, 0.05, 576))[None].astype(np.float32),
        "state": np.zeros((2, 1, 128), np.float32),
        "sr": np.array(16000, np.int64),
    }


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
    "distilbert": (distilbert, sentence),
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
    for name in args.names or [name for name in SUITE if name != "distilbert"]:
        print(write(name, args.out_dir, args.seed, args.feeds))


if __name__ == "__main__":
    main()
