"""Small models of transformers, from their folder and raw samples to a folder again."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from autotune.study.study_file import make_spec
from tests.providers import need
from tests.support import reference_session, run_json

pytestmark = pytest.mark.slow

WORDS = [f"w{index}" for index in range(40)]
RERANKER = f"""
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "more", "word", *{WORDS}]
open("vocab.txt", "w").write("\\n".join(words))
t.BertTokenizerFast.from_pretrained(".").save_pretrained(".")
config = t.BertConfig(vocab_size=len(words), num_labels=1, initializer_range=0.2, **SMALL)
t.BertForSequenceClassification(config).save_pretrained(".")
"""
CLASSIFIER = """
t.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(".")
t.ViTForImageClassification(t.ViTConfig(image_size=32, **SMALL)).save_pretrained(".")
"""
SMALL = dict.fromkeys(("hidden_size", "intermediate_size"), 32)
SMALL |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def model_folder(folder, script):
    need(importlib.util.find_spec("transformers"), "the extra `export`")
    folder.mkdir()
    head = f"import torch, transformers as t; torch.manual_seed(0); SMALL = {SMALL}"
    subprocess.run([sys.executable, "-c", head + script], cwd=folder, check=True)
    return folder


def test_a_reranker_is_tuned_from_pairs_and_written_back(tmp_path):
    folder, rng = model_folder(tmp_path / "ranker", RERANKER), np.random.default_rng(0)
    rows = [f"{query},{' '.join(rng.choice(WORDS, n))}" for query in WORDS[:8] for n in (3, 9, 20)]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage", *rows]))
    out = tmp_path / "out"
    report = run_json("tune", folder, "--samples", tmp_path / "pairs.csv", "--quick", "--out", out)

    assert [each["measure"] for each in report["quality"]["losses"]] == [
        "share of swapped pairs of 'logits'"
    ]
    assert report["serving"]["folder"] == "model"
    written = out / "model/onnx/model.onnx"
    assert written.read_bytes() == (out / "bundle/champion.onnx").read_bytes()
    names = {path.name for path in (out / "model").iterdir()}
    assert {"config.json", "tokenizer.json"} <= names and "model.safetensors" not in names
    feed = dict(np.load(out / "bundle/perf_input.npz"))
    assert reference_session(written).run(["logits"], feed)[0].shape == (3, 1)

    again = make_spec(written, {"samples": tmp_path / "pairs.csv"})
    assert again.model == written and len([*again.inputs.iterdir()]) == 8


def test_a_winml_config_gives_the_task_the_images_and_the_opset(tmp_path):
    folder = model_folder(tmp_path / "vit", CLASSIFIER)
    (tmp_path / "photos").mkdir()
    for index, mode in enumerate(("RGB", "L", "RGBA", "P")):
        Image.new(mode, (40, 20 + index), index).save(tmp_path / f"photos/{index}.PNG")
    config = {
        "loader": {"task": "image-classification"},
        "export": {"opset_version": 20, "batch_size": 2},
        "eval": {"dataset": {"path": "photos"}},
    }
    (tmp_path / "winml.json").write_text(json.dumps(config))
    spec = make_spec(folder, {"config": tmp_path / "winml.json"})

    assert spec.measure == {"logits": "+top1"} and not spec.config.notices
    assert onnx.load(spec.model).opset_import[0].version == 20
    shapes = [np.load(file)["pixel_values"].shape for file in spec.inputs.iterdir()]
    assert shapes == [(2, 3, 32, 32)] * 2
