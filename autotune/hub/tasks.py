"""What a model from the hub is for, which decides its export, its feeds and its measure."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.configs.json_file import read_json
from autotune.errors import InputError, unknown_name

CONFIG = "config.json"
Media = Literal["text", "image", "sound"]


@dataclass(frozen=True)
class Task:
    """`loader` is the class of transformers that gives `output`, which `measure` judges."""

    name: str
    loader: str
    output: str
    measure: str
    media: Media


_SEQUENCES = "AutoModelForSequenceClassification"
EMBEDDING = Task("embedding", "AutoModel", "last_hidden_state", "+cosine", "text")
TEXT = Task("text-classification", _SEQUENCES, "logits", "+top1", "text")
RERANKING = Task("reranking", _SEQUENCES, "logits", "+order", "text")
IMAGES = Task("image-classification", "AutoModelForImageClassification", "logits", "+top1", "image")
SOUNDS = Task("audio-classification", "AutoModelForAudioClassification", "logits", "+top1", "sound")
IMAGE_EMBEDDING = Task("image-embedding", "AutoModel", "last_hidden_state", "+cosine", "image")
_TASKS = {task.name: task for task in (EMBEDDING, TEXT, RERANKING, IMAGES, SOUNDS, IMAGE_EMBEDDING)}
# The names that the hub and winml give them.
_ALIASES = {
    "feature-extraction": EMBEDDING,
    "sentence-similarity": EMBEDDING,
    "sentiment-analysis": TEXT,
    "text-ranking": RERANKING,
    "image-feature-extraction": IMAGE_EMBEDDING,
}
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "EncoderDecoderModel")


def find_task(folder: Path, name: str | None) -> Task:
    """Return the task of this name, or else the one that a model's config implies."""
    config = read_json(folder / CONFIG)
    architecture = str((config.get("architectures") or ["Model"])[0])
    one_score = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    if name:
        if (task := (_TASKS | _ALIASES).get(name.replace("_", "-"))) is None:
            raise unknown_name("task", name, _TASKS)
        return replace(TEXT, measure=RERANKING.measure) if task == TEXT and one_score else task
    described = folder / "preprocessor_config.json"
    processor = read_json(described) if described.is_file() else None
    takes_audio = processor is not None and "sampling_rate" in processor
    if architecture.endswith(("ForSequenceClassification", "ForAudioClassification")):
        return SOUNDS if takes_audio else RERANKING if one_score else TEXT
    if "ForImageClassification" in architecture:
        return IMAGES
    if (folder / "modules.json").is_file():
        return EMBEDDING
    if architecture.endswith(_GENERATING):
        raise InputError(
            f"{architecture} generates in a loop, which only a program can drive. Export it with "
            "`optimum-cli export onnx`, then: autotune record --out rec -- python app.py"
        )
    if architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and not takes_audio:
        return EMBEDDING if processor is None else IMAGE_EMBEDDING
    raise InputError(
        f"{architecture} has none of the tasks that autotune exports: {', '.join(_TASKS)}. Name "
        "one with --task, or run your own export under `autotune record -- python app.py`."
    )


def require_trust(folder: Path, trusted: bool) -> None:
    """Refuse a model that is defined by code in its repository, unless the user trusts that."""
    if read_json(folder / CONFIG).get("auto_map") and not trusted:
        raise InputError(
            "The model is defined by Python code in its repository. If you have read that code "
            "and trust it, add --trust-remote-code."
        )
