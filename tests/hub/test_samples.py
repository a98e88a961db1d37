"""Raw samples as people save them, and what a model's config says that it is for."""

import json
import sys

import pytest

import autotune
from autotune import InputError
from autotune.disk import cache_folder
from autotune.hub.child.feeds import _batches
from autotune.hub.child.samples import read_samples
from autotune.hub.tasks import EMBEDDING, IMAGES, RERANKING, TEXT, find_task
from autotune.report.command import command_line
from autotune.report.quality import LOSSY_HELD_OUT
from autotune.spec import Spec
from autotune.study.study_file import make_spec
from tests.nets import plain_mlp
from tests.support import run, save

PAIRS = [("why, é", "NA"), ("007", "a b")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffwhy, é\tNA\r\n\r\n007\ta b"),
        ("a.CSV", '\ufeffid, Query ,Passage\r\n1,"why, é",NA\r\n2, 007,a b \r\n,,\r\n'),
        ("a.tsv", "question\tanswer\nwhy, é\tNA\n007\ta b\n"),
        ("a.jsonl", "".join(json.dumps({"query": q, "text": t}) + "\n" for q, t in PAIRS)),
    ],
)
def test_each_form_gives_the_same_pairs(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_samples(str(tmp_path / name), RERANKING) == PAIRS


@pytest.mark.parametrize(
    ("name", "data", "task", "words"),
    [
        ("a.txt", b"one text", RERANKING, "takes pairs"),
        ("a.txt", b"a\tb\nc", TEXT, "both single texts and pairs"),
        ("a.txt", b"caf\xe9", EMBEDDING, "not UTF-8"),
        ("a.txt", b"\n", EMBEDDING, "holds no text"),
        ("a.txt", b"a", IMAGES, "a folder of images"),
        ("a.csv", b"query;passage\na;b", RERANKING, "has the columns"),
        ("a.csv", b"query,passage\na,b,c", RERANKING, "name every column"),
        ("a.csv", b"", RERANKING, "cannot be read as a table"),
    ],
)
def test_bad_samples_are_named(tmp_path, name, data, task, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=words):
        read_samples(str(tmp_path / name), task)


def test_a_quote_in_a_tsv_file_is_text(tmp_path):
    (tmp_path / "a.tsv").write_text('query\tpassage\na\t"b\nc\td"\n')
    assert read_samples(str(tmp_path / "a.tsv"), RERANKING) == [("a", '"b'), ("c", 'd"')]


def test_a_mistyped_file_is_no_data_set():
    with pytest.raises(InputError, match="does not exist"):
        read_samples("data/texts.txt", EMBEDDING)


def test_a_batch_of_pairs_is_one_querys():
    samples = [(query, str(index)) for index in range(3) for query in "ab"]
    assert _batches(samples, RERANKING, None) == [samples[::2], samples[1::2]]
    assert _batches(samples, RERANKING, 4) == [samples[:4], samples[4:]]


@pytest.mark.parametrize(
    ("config", "name", "task"),
    [
        ({"architectures": ["BertForMaskedLM"]}, None, EMBEDDING),
        ({"architectures": ["BertForSequenceClassification"]}, None, TEXT),
        ({"architectures": ["XForSequenceClassification"], "id2label": {0: ""}}, None, RERANKING),
        ({"architectures": ["ViTForImageClassification"]}, None, IMAGES),
        ({"architectures": ["GPT2LMHeadModel"]}, "feature-extraction", EMBEDDING),
    ],
)
def test_the_task_follows_from_the_config(tmp_path, config, name, task):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_task(tmp_path, name) == task


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["T5ForConditionalGeneration"]}, "autotune record"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "--trust-remote-code"),
    ],
)
def test_what_is_not_exported_says_what_to_do(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=words):
        make_spec(tmp_path, {"samples": "texts.txt"})


@pytest.mark.slow
def test_things_in_the_wrong_place_get_the_right_command(tmp_path):
    model, texts = save(plain_mlp(), tmp_path / "m"), tmp_path / "texts.txt"
    texts.write_text("a")
    for words, advice in {
        ("bert-base-uncased",): "hf://OWNER/REPO --samples",
        (model.parent,): str(model),
        (texts,): "--samples",
        (model, "--inputs", texts): "go to --samples",
        (model, "--inputs", tmp_path): "go to --samples",
        (model, "--samples", texts): "autotune record",
    }.items():
        assert advice in run("tune", *words, "--out", tmp_path / "out", status=2).stderr


def test_mistyped_samples_are_refused_before_anything_is_fetched(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"txets\.txt does not exist"):
        make_spec("hf://me/net", {"samples": "txets.txt"})


def test_a_folder_in_use_is_refused_before_anything_is_fetched(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "bundle").mkdir()
    with pytest.raises(InputError, match="Choose another --out"):
        autotune.tune("hf://me/net", out=tmp_path)


@pytest.mark.parametrize(
    ("model", "folder", "word"),
    [
        ("exports/1/net/model.onnx", "hub/me/net/main", "hf://me/net"),
        ("exports/1/net/model.onnx", "models/mine", "mine"),
        ("hub/me/net/v2/onnx/model.onnx", "hub/me/net/v2", "hf://me/net@v2/onnx/model.onnx"),
    ],
)
def test_the_reports_command_names_the_model_as_the_user_did(model, folder, word):
    spec = Spec(model=cache_folder() / model, hub_folder=cache_folder() / folder)
    assert command_line(spec) == f"autotune tune {word}"


@pytest.mark.parametrize("count", [32, 60, 63, 100, 511, 3000])
def test_default_batches_leave_enough_to_hold_out_for_a_lossy_champion(count):
    batches = _batches([(f"text {i}",) for i in range(count)], EMBEDDING, None)
    assert len(batches) // 2 >= LOSSY_HELD_OUT
