"""Seeded input feeds for the suite's models."""

from __future__ import annotations

import io
import json
import re
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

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


def text(rng: Generator, words: int) -> str:
    """Return a run of words from Python's manual."""
    start = rng.integers(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def photo(rng: Generator, size: int = 224) -> Feed:
    """Return a normalized crop of one of scikit-image's photographs."""
    data = wheel("scikit-image").read(f"skimage/data/{rng.choice(PHOTOS)}")
    image = Image.open(io.BytesIO(data)).convert("RGB")
    side = int(min(image.size) * rng.uniform(0.6, 1))
    x, y = (int(rng.integers(n - side + 1)) for n in image.size)
    pixels = np.asarray(image.crop((x, y, x + side, y + side)).resize((size, size))) / 255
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


def vowels(rng: Generator, seconds: float) -> NDArray[np.float32]:
    """Return made-up speech at 16 kHz: the harmonics of a wavering pitch, in syllables."""
    time = np.arange(int(seconds * 16000)) / 16000
    pitch = rng.uniform(90, 220) * (1 + 0.2 * np.sin(time * rng.uniform(1, 4)))
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    voice = sum(np.sin(k * phase) * rng.uniform(0, 1) / k for k in range(1, 16))
    sound = 0.1 * voice * np.sin(time * rng.uniform(6, 14)).clip(0)
    return np.asarray(sound + rng.normal(0, 0.003, len(time)), np.float32)


def utterance(rng: Generator) -> Feed:
    """Return one to three seconds of sound, normalized."""
    sound = vowels(rng, rng.uniform(1, 3))
    return {"input_values": ((sound - sound.mean()) / sound.std())[None]}
