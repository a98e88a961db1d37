"""`--session`, the user's own session as the baseline."""

import json

import pytest

from autotune import InputError
from autotune.study.study_file import make_spec
from autotune.targets.target import Target


def spec_with(folder, document, **settings):
    (folder / "s.json").write_text(json.dumps(document), "utf-8-sig")
    return make_spec("m.onnx", {"session": folder / "s.json", **settings})


def test_every_plan_starts_from_it_and_flags_win(tmp_path):
    own = {
        "options": {"intra_op_num_threads": 3, "enable_cpu_mem_arena": False},
        "config": {"k": 1},
    }
    plan = Target.of(spec_with(tmp_path, own)).plan([])
    assert (plan.options, plan.config) == (own["options"], {"k": "1"})
    assert spec_with(tmp_path, own, threads=2).threads == 2


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"intra_op_num_threads": 1}, "belongs inside"),
        ({"options": {"enable_mem_patern": False}}, "enable_mem_pattern"),
        ({"options": {"execution_mode": "fast"}}, "ORT_SEQUENTIAL"),
    ],
)
def test_a_mistake_is_named(tmp_path, document, words):
    with pytest.raises(InputError, match=words):
        spec_with(tmp_path, document)
