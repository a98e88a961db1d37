import json

import pytest

from autotune.configs.exchange import read_config
from autotune.errors import InputError
from tests.configs.samples import WINML, read, vitisai


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_editors_encoding_reads_the_same(tmp_path, encoding):
    text = json.dumps(WINML, indent=2).replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding)) == read(tmp_path, WINML)


def _options(**options):
    return {"compile": {"ep_config": {"provider_options": options}}}


BAD = [
    (b"", "The file is empty"),
    (b"{'auto': true}", "not valid JSON"),
    (b'{"auto": true,}', "comma"),
    (b'{\n// mine\n"auto": true}', "no comments"),
    (b'{"quant": {"calibration_load_path": "C:\\models"}}', "In a path"),
    (b'{"loader": {"task": "caf\xe9"}}', "not UTF-8"),
    (b"[]", "one JSON object"),
    (b'{"quant": {"samples": 1, "samples": 2}}', "'quant.samples' is given twice"),
    (b'{"eval": {"x": NaN}}', "'eval.x' is not a finite"),
    (b'{"eval": {"x": "\\ud800"}}', "not text"),
    (b'{"quant": {"calibration_load_path": "a\\u0000"}}', "not text"),
    (b'{"eval": ' + b"9" * 5000 + b"}", "too many digits"),
    (b'{"eval": ' + b"[" * 50 + b"]" * 50 + b"}", "nested too deeply"),
    (b'{"eval": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
    (b" " * (1 << 20) + b"{}", "over 1 MiB"),
    ({}, "neither a winml"),
    ({"auto": True, "passes": []}, "one of the two"),
    ({"qaunt": {}}, "Did you mean 'quant'"),
    ({"auto": True, "Compile": {}}, "Did you mean 'compile'"),
    ({"auto": "no"}, "Bad value \"no\" for 'auto'"),
    ({"quant": []}, "'quant': it should be an object"),
    ({"quant": {"weigth_type": "int8"}}, "'quant.weigth_type'. Did you mean 'weight_type'"),
    ({"quant": {"weight_type": "int4"}}, "'quant.weight_type': it should be 'uint8'"),
    ({"quant": {"samples": 0}}, "quant.samples"),
    ({"quant": {"samples": True}}, "quant.samples"),
    ({"quant": {"op_types_to_quantize": ["Add"]}}, "name MatMul, Gemm or Conv"),
    ({"optim": {"gelu_fusoin": True}}, "Did you mean 'gelu_fusion'"),
    ({"optim": {"gelu_fusion": "yes"}}, "optim.gelu_fusion"),
    ({"export": {"input_tensors": [{"name": "x", "shape": [1.5]}]}}, "input_tensors.0.shape"),
    ({"compile": {"ep_config": {"provider": "qnm"}}}, "Did you mean 'qnn'"),
    (_options(soc_model=[60]), "provider_options.soc_model"),
    ({"passes": [{"name": "init", "plugni": "x"}]}, "Did you mean 'plugin'"),
    (vitisai(device=" "), "name the part"),
    (vitisai(device=2), "vaiml_config.device"),
    (vitisai(optimise_level=3), "Did you mean 'optimize_level'"),
    (vitisai(optimize_level=5), "from 1 to 4"),
    (vitisai(optimize_level="2"), "from 1 to 4"),
    (vitisai(threshold_gops_percent=101), "from 0 to 100"),
    (vitisai(dp_size=0), "from 1 to 9"),
    (vitisai(tp_size=10), "from 0 to 9"),
    (vitisai(device="t20", tp_size=7), "t20 takes at most 6"),
    (vitisai(preferred_data_storage="packed"), "choose from auto, vectorized"),
    (vitisai(fe_args="a=1", fe_experiment="a=0"), "another name for 'fe_args'"),
    (vitisai(custom_ops={"my.Op": {}}), "custom_ops.my.Op.op_config' is missing"),
    (vitisai(custom_ops=["my.Op"]), "custom_ops': it should be an object"),
    (vitisai() | {"target": "VAIM"}, "Did you mean 'VAIML'"),
    (vitisai() | {"targets": [{"name": "VAIML", "pass": ["innit"]}]}, "Did you mean 'init'"),
    (vitisai() | {"targets": [{"name": "VAIML", "pass": ["init"]}]}, "must name one pass"),
    (vitisai() | {"passes": vitisai()["passes"] * 2}, "two entries named 'init'"),
]


@pytest.mark.parametrize(("document", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_file_gets_one_message_that_names_it(tmp_path, document, message):
    with pytest.raises(InputError) as caught:
        read(tmp_path, document)
    text = str(caught.value)
    assert message in text
    assert "config.json" in text and "\n" not in text


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_what_is_not_a_file_cannot_be_read(tmp_path, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_config(tmp_path / name)
