"""The fields of a winml build config, with winml's own defaults.

They are those of its reference page, and those that its commands write beyond it.
https://github.com/microsoft/winml-cli/blob/main/docs/reference/index.md
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from autotune.configs.fields import Table
from autotune.settings import word

_Word = BeforeValidator(word)
_Integers = Annotated[Literal["uint8", "int8", "uint16", "int16"], _Word]
_Count = Annotated[int, Field(ge=1)]

# winml's name for each target that it has.
PROVIDERS = {
    **{n: n for n in ("qnn", "cpu", "cuda", "dml", "openvino", "tensorrt", "vitisai", "migraphx")},
    "tensorrt_rtx": "nvtensorrtrtx",
}
# What winml gives QNN on an NPU unless the file says otherwise, and QNN's own defaults.
QNN_ON_NPU = {"htp_performance_mode": "burst", "htp_graph_finalization_optimization_mode": "3"}
QNN_UNSET = {"htp_performance_mode": "default", "htp_graph_finalization_optimization_mode": "0"}


class InputTensor(Table):
    """An entry of `export.input_tensors`."""

    name: str | None = None
    dtype: str | None = None
    shape: list[Any] | None = None
    value_range: list[float] | None = None


class Export(Table):
    """How the model left PyTorch."""

    batch_size: _Count = 1
    input_tensors: list[InputTensor] | None = None
    dynamic_axes: dict[str, Any] | None = None
    opset_version: int = 17
    output_tensors: list[Any] | None = None
    export_params: bool = True
    do_constant_folding: bool = True
    verbose: bool = False
    dynamo: bool = False
    enable_hierarchy_tags: bool = True
    clean_onnx: bool = False
    hierarchy_tag_format: Annotated[Literal["full", "module_only"], _Word] = "full"
    compatibility: dict[str, Any] | None = None
    target: str = "onnx"
    options: dict[str, Any] | None = None


class Quant(Table):
    """Quantization."""

    mode: Annotated[Literal["qdq", "static", "dynamic", "rtn", "fp16"], _Word] = "qdq"
    weight_type: _Integers = "uint8"
    activation_type: _Integers = "uint8"
    calibration_method: Annotated[Literal["minmax", "entropy", "percentile"], _Word] = "minmax"
    samples: _Count = 10
    calibration_samples: _Count | None = None
    per_channel: bool = False
    symmetric: bool = False
    reduce_range: bool | None = None
    rtn_bits: Literal[2, 4, 8] = 4
    rtn_block_size: Literal[16, 32, 64, 128, 256] = 128
    rtn_accuracy_level: Annotated[int, Field(ge=0, le=4)] = 0
    distribution: Annotated[str, _Word] = "uniform"
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    calibration_load_path: str | None = None
    calibration_save_path: str | None = None
    op_types_to_quantize: list[str] | None = None
    nodes_to_exclude: list[str] | None = None
    task: str | None = None
    model_name: str | None = None
    model_id: str | None = None
    model_type: str | None = None
    dataset_name: str | None = None
    weight_symmetric: bool | None = None
    activation_symmetric: bool | None = None
    rtn_symmetric: bool = True
    save_calibration: bool = False
    fp16_keep_io_types: bool = True
    fp16_op_block_list: list[str] | None = None


class _Provider(Table):
    device: Annotated[Literal["auto", "npu", "gpu", "cpu"], _Word] = "auto"
    enable_ep_context: bool = True
    embed_context: bool = False
    compiler: Annotated[Literal["ort", "ort_session", "qairt"], _Word] = "ort"
    provider_options: dict[str, Any] = Field(default_factory=dict)
    provider_option_file_keys: list[str] = Field(default_factory=list)
    qnn_sdk_root: str | None = None


class EpConfig(_Provider):
    """The provider, as the reference page nests it. winml's code does not read this form."""

    provider: str | None = "qnn"


class Compile(_Provider):
    """Compilation. winml's commands write the provider's fields here, with no `ep_config`."""

    ep_config: EpConfig | None = None
    execution_provider: str | None = "qnn"
    ep_device: dict[str, Any] | None = None
    validates: bool = Field(default=True, alias="validate")
    verbose: bool = False


class Build(Table):
    """The whole file."""

    loader: dict[str, Any] | None = None
    export: Export | None = None
    optim: dict[str, Any] | None = None
    quant: Quant | None = None
    compile: Compile | None = None
    eval: dict[str, Any] | None = None
    auto: bool = True
    skip_optimize: bool = False
