"""Configuration files as their tools' users have them."""

import json

from autotune.configs.exchange import read_config
from autotune.spec import Spec

WINML = {
    "loader": {"task": "image-classification", "model_type": "resnet"},
    "export": {"opset_version": 17, "batch_size": 1},
    "optim": {"gelu_fusion": True, "matmul_add_fusion": False},
    "quant": {"mode": "qdq", "activation_type": "uint16", "dataset_name": "pets"},
    "compile": {"ep_config": {"provider": "qnn", "device": "npu"}, "validate": True},
}


def vitisai(**options):
    partition = {"name": "vaiml_partition", "plugin": "vaip-pass_vaiml_partition"}
    return {
        "passes": [
            {"name": "init", "plugin": "vaip-pass_init"},
            partition | {"vaiml_config": {"device": "ve2-xc2ve3858"} | options},
        ],
        "target": "VAIML",
        "targets": [{"name": "VAIML", "pass": ["init", "vaiml_partition"]}],
    }


def ryzen_int8(with_targets):
    """A file in the form that Ryzen AI installs: many passes, and later ones with many targets."""
    compiler = {"subPass": [{"name": "fold"}], "xcompilerAttrs": {"opt_level": {"uintValue": 2}}}
    passes = [
        {"name": "init", "plugin": "vaip-pass_init"},
        {"name": "fuse_top", "plugin": "vaip-pass_py_ext", "disabled": True, "pyExt": {}},
        {"name": "fuse_DPU", "plugin": "vaip-pass_level1_dpu", "passDpuParam": compiler},
    ]
    if not with_targets:
        return {"passes": passes}
    return {
        "passes": [*passes, vitisai()["passes"][1]],
        "mepTable": [{"modelName": "mine", "target": "vision"}],
        "target": "vision",
        "targets": [
            {"name": "vision", "xclbin": "4x4.xclbin", "pass": ["init", "fuse_DPU"]},
            {"name": "unused", "pass": ["init", "not_in_this_file"]},
            *vitisai()["targets"],
        ],
    }


def read(folder, document):
    path = folder / "config.json"
    path.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    return read_config(path)


def spec_of(config, **flags):
    return Spec.parse({"model": "m.onnx", "config": config} | config.settings | flags)
