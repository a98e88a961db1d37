"""The suite's models that PyTorch exports, and the feeds that need their preprocessors."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from feeds import Feed, text, vowels
from numpy.random import Generator

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORER = "distilbert/distilgpt2"
LAYERS, KV_HEADS, HEAD_SIZE = 30, 3, 64
CACHE_NAMES = [f"{i}.{part}" for i in range(LAYERS) for part in ("key", "value")]


def export(module: Any, args: tuple[Any, ...], path: Path, **options: Any) -> None:
    """Export with PyTorch's default exporter, as one file."""
    import torch

    torch.onnx.export(module.eval(), args, path, external_data=False, verbose=False, **options)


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


def dinov2(path: Path) -> None:
    """Export DINOv2-small for 224 x 224 images, with a free batch axis."""
    import torch
    from transformers import AutoModel

    export(
        AutoModel.from_pretrained("facebook/dinov2-small"),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["pixels"],
        output_names=["last_hidden_state", "pooler_output"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
    )


def whisper_encoder(path: Path) -> None:
    """Export Whisper-tiny's encoder, whose attention spans 1,500 positions."""
    import torch
    from transformers import AutoModel

    export(
        AutoModel.from_pretrained("openai/whisper-tiny").encoder,
        (torch.zeros(1, 80, 3000),),
        path,
        input_names=["input_features"],
        output_names=["last_hidden_state"],
    )


def spectrogram(rng: Generator) -> Feed:
    """Return the log-mel features of made-up speech, padded to 30 s."""
    from transformers import WhisperFeatureExtractor

    sound = vowels(rng, rng.uniform(4, 28))
    features = WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np")
    return {"input_features": features["input_features"].astype(np.float32)}


@cache
def decoder_step() -> Any:
    """Wrap the language model so that its key-value cache is flat inputs and outputs."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)

        def forward(self, ids: Any, mask: Any, positions: Any, past: list[Any]) -> Any:
            held = DynamicCache()
            for layer in range(LAYERS):
                held.update(past[2 * layer], past[2 * layer + 1], layer)
            out = self.model(ids, mask, positions, past_key_values=held, use_cache=True)
            return out.logits, *(t for layer in held.layers for t in (layer.keys, layer.values))

    return Step().eval()


def smollm2(path: Path) -> None:
    """Export one decoding step, for any number of new and of cached tokens."""
    import torch

    free = torch.export.Dim.DYNAMIC
    ids, mask = torch.ones(1, 3, dtype=torch.int64), torch.ones(1, 8, dtype=torch.int64)
    past = [torch.zeros(1, KV_HEADS, 5, HEAD_SIZE) for _ in CACHE_NAMES]
    names = ["input_ids", "attention_mask", "position_ids"]
    export(
        decoder_step(),
        (ids, mask, torch.arange(5, 8)[None], past),
        path,
        input_names=names + [f"past_key_values.{name}" for name in CACHE_NAMES],
        output_names=["logits", *(f"present.{name}" for name in CACHE_NAMES)],
        dynamic_shapes=({1: free}, {1: free}, {1: free}, [{2: free} for _ in past]),
    )


def next_token(rng: Generator) -> Feed:
    """Return the step that follows a prompt of 32, 64 or 128 tokens."""
    import torch

    length = int(rng.choice([32, 64, 128]))
    ids = tokenizer(LANGUAGE_MODEL)(text(rng, 200), return_tensors="pt")
    ids = ids["input_ids"][:, : length + 1]
    with torch.no_grad():
        held = decoder_step().model(ids[:, :-1], use_cache=True).past_key_values
    past = (t.numpy() for layer in held.layers for t in (layer.keys, layer.values))
    return {
        "input_ids": ids[:, -1:].numpy(),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.array([[length]], np.int64),
    } | {f"past_key_values.{name}": t for name, t in zip(CACHE_NAMES, past, strict=True)}


@cache
def tokenizer(repo: str) -> Any:
    """Load a model's tokenizer."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repo)


def mobilenet(path: Path) -> None:
    """Export MobileNetV3-small with the TorchScript exporter, as most published files were."""
    import timm
    import torch

    model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True)
    names = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
    export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17, **names)


def swin(path: Path) -> None:
    """Export Swin-tiny, whose attention works in shifted windows, with the TorchScript exporter."""
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/swin-tiny-patch4-window7-224"
    )
    names = {"input_names": ["pixels"], "output_names": ["logits"]}
    export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17, **names)


def detr(path: Path) -> None:
    """Export the DETR detector's scores and boxes, for 384 x 384 images."""
    import torch
    from transformers import AutoModelForObjectDetection

    class Detector(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")

        def forward(self, pixels: Any) -> Any:
            found = self.model(pixels)
            return found.logits, found.pred_boxes

    names = {"input_names": ["pixels"], "output_names": ["logits", "boxes"]}
    export(Detector(), (torch.zeros(1, 3, 384, 384),), path, **names)


def wav2vec2(path: Path) -> None:
    """Export the wav2vec 2.0 recognizer with the TorchScript exporter, for any length."""
    import torch
    from transformers import AutoModelForCTC

    export(
        AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        (torch.zeros(1, 16000),),
        path,
        dynamo=False,
        opset_version=17,
        input_names=["input_values"],
        output_names=["logits"],
        dynamic_axes={"input_values": {0: "batch", 1: "samples"}},
    )


def distilgpt2(path: Path) -> None:
    """Export DistilGPT-2 without a cache, as it is used to score a text."""
    import torch
    from transformers import AutoModelForCausalLM

    export(
        AutoModelForCausalLM.from_pretrained(SCORER, use_cache=False),
        (torch.ones(1, 8, dtype=torch.int64),),
        path,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=({1: torch.export.Dim.DYNAMIC},),
    )


def passage(rng: Generator) -> Feed:
    """Return the tokens of 16 to 48 words."""
    ids = tokenizer(SCORER)(text(rng, int(rng.integers(16, 49))))["input_ids"]
    return {"input_ids": np.array([ids], np.int64)}
