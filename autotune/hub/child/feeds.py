"""From raw samples to feeds, by the preprocessor that the model came with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from autotune.configs.json_file import read_json
from autotune.errors import InputError
from autotune.hub.child.samples import Sample, read_samples
from autotune.hub.tasks import RERANKING, Task
from autotune.model.load import parse

Preprocess = Callable[[Sequence[Sample]], Mapping[str, Any]]

MAX_BATCHES = 64
# Half of the feeds are held out, and a lossy champion needs 16 of those to be verified. So batches
# of the default size shrink to give these.
_ENOUGH_BATCHES = 32
_TEXTS, _PAIRS = 16, 32
_SOUND_SECONDS = 30


@dataclass(frozen=True)
class FeedInfo:
    """The output that the task reads, the `mask` of its padding, and what the user should know."""

    output: str
    mask: dict[str, str]
    notices: list[str]


def write_feeds(
    folder: Path, task: Task, model: Path, source: str, size: int | None, trusted: bool, to: Path
) -> FeedInfo:
    """Write one file for each batch of the samples."""
    graph = parse(model).graph
    stored = {tensor.name for tensor in graph.initializer}
    types = {
        port.name: onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        for port in graph.input
        if port.name not in stored
    }
    batches, notices = _batches(read_samples(source, task), task, size), []
    if (count := len(batches)) > MAX_BATCHES:
        batches = [batches[index * count // MAX_BATCHES] for index in range(MAX_BATCHES)]
        notices.append(f"Using {MAX_BATCHES} of {count} batches, spread over all the samples.")
    preprocess = preprocessor(folder, task, trusted)
    to.mkdir()
    for index, batch in enumerate(batches):
        arrays = dict(preprocess(batch))
        if "input_ids" in arrays:
            arrays.setdefault("token_type_ids", np.zeros_like(arrays["input_ids"]))
        if missing := types.keys() - arrays.keys():
            raise InputError(f"The model takes '{min(missing)}', which its preprocessor lacks.")
        feed: dict[str, Any] = {
            name: np.asarray(arrays[name], kind) for name, kind in types.items()
        }
        np.savez(to / f"batch{index:03}.npz", **feed)
    names = [port.name for port in graph.output]
    padded = {"last_hidden_state", "token_embeddings"} if "attention_mask" in types else set()
    mask = {name: "attention_mask" for name in names if name in padded}
    return FeedInfo(task.output if task.output in names else names[0], mask, notices)


def _batches(samples: Sequence[Sample], task: Task, size: int | None) -> list[Sequence[Sample]]:
    """A reranker scores the passages of one query in a call, and their order is what counts."""
    groups = [list(samples)]
    if task == RERANKING and size is None:
        queries: dict[str, list[Sample]] = {}
        for sample in samples:
            queries.setdefault(sample[0], []).append(sample)
        if 2 * len(queries) <= len(samples):
            groups, size = [*queries.values()], _PAIRS
    if size is None:
        most = _TEXTS if task.media == "text" else 1
        size = max(1 + (task == RERANKING), min(most, len(samples) // _ENOUGH_BATCHES))
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def preprocessor(folder: Path, task: Task, trusted: bool) -> Preprocess:
    """Load what turns a batch of samples into arrays."""
    import transformers

    transformers.logging.set_verbosity_error()
    options = {"trust_remote_code": trusted, "local_files_only": True}
    if task.media == "image":
        return partial(_images, transformers.AutoImageProcessor.from_pretrained(folder, **options))
    if task.media == "sound":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, **options)
        return partial(_sounds, extractor)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
    if (own := folder / "sentence_bert_config.json").is_file():
        longest = read_json(own).get("max_seq_length") or longest
    return partial(_texts, tokenizer, longest)


def _texts(tokenizer: Any, longest: int, batch: Sequence[Sample]) -> Any:
    columns = map(list, zip(*batch, strict=True))
    return tokenizer(
        *columns, padding=True, truncation=True, max_length=longest, return_tensors="np"
    )


def _images(processor: Any, batch: Sequence[Sample]) -> Any:
    from PIL import Image, ImageOps

    images = []
    for file in itertools.chain(*batch):
        try:
            with Image.open(file) as image:
                images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {file}: {error}") from None
    return {name: np.stack(arrays) for name, arrays in processor(images).items()}


def _sounds(extractor: Any, batch: Sequence[Sample]) -> Any:
    import soundfile
    from scipy.signal import resample_poly

    waves, rate = [], extractor.sampling_rate
    for file in itertools.chain(*batch):
        try:
            with soundfile.SoundFile(file) as sound:
                own = sound.samplerate
                wave = sound.read(_SOUND_SECONDS * own, "float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise InputError(f"Cannot read the sound {file}: {error}") from None
        waves.append(resample_poly(wave.mean(axis=1), rate, own))
    padding = {"padding": True} if "input_values" in extractor.model_input_names else {}
    return extractor(waves, sampling_rate=rate, return_tensors="np", **padding)
