"""The knobs that winml's fields stand for. Reading and writing use the same tables."""

from __future__ import annotations


def _runtime(*names: str) -> tuple[str, ...]:
    return tuple(f"optimizer.{name}" for name in names)


# GELU and LayerNorm fusion run at two levels, under a name for each.
OPTIM: dict[str, tuple[str, ...]] = {
    "gelu_fusion": (*_runtime("GeluFusionL1", "GeluFusionL2"), "fuse_gelu"),
    "layer_norm_fusion": (*_runtime("LayerNormFusionL1", "LayerNormFusionL2"), "fuse_norm"),
    "matmul_add_fusion": _runtime("MatMulAddFusion"),
    "attention_fusion": (*_runtime("AttentionFusion"), "transformer.attention"),
    "bias_dropout_fusion": _runtime("BiasDropoutFusion"),
    "bias_gelu_fusion": (*_runtime("BiasGeluFusion"), "transformer.gelu"),
    "bias_skip_layer_norm_fusion": _runtime("BiasSkipLayerNormFusion"),
    "bias_softmax_fusion": _runtime("BiasSoftmaxFusion"),
    "clamp_constant_values": ("clamp_masks",),
    "concat_slice_elimination": _runtime("ConcatSliceElimination"),
    "constant_folding": _runtime("ConstantFolding"),
    "conv_activation_fusion": _runtime("ConvActivationFusion"),
    "conv_add_activation_fusion": _runtime("ConvAddActivationFusion"),
    "conv_channel_affine_folding": ("fold_affine",),
    "double_qdq_pairs_remover": _runtime("DoubleQDQPairsRemover"),
    "dynamic_quantize_matmul_fusion": _runtime("DynamicQuantizeMatMulFusion"),
    "embed_layer_norm_fusion": (*_runtime("EmbedLayerNormFusion"), "transformer.embedding"),
    "fast_gelu_fusion": _runtime("FastGeluFusion"),
    "gather_slice_to_split_fusion": _runtime("GatherSliceToSplitFusion"),
    "gather_to_slice_fusion": _runtime("GatherToSliceFusion"),
    "gelu_approximation": ("gelu_approximation",),
    "gemm_activation_fusion": _runtime("GemmActivationFusion"),
    "matmul_activation_fusion": _runtime("MatMulActivationFusion"),
    "matmul_scale_fusion": _runtime("MatMulScaleFusion"),
    "matmul_transpose_fusion": _runtime("MatmulTransposeFusion"),
    "nchwc_transformer": _runtime("NchwcTransformer"),
    "nhwc_transformer": _runtime("NhwcTransformer"),
    "quick_gelu_fusion": _runtime("QuickGeluFusion"),
    "remove_isnan_in_attention_mask": ("drop_nan_guards",),
    "simplified_layer_norm_fusion": _runtime("SimplifiedLayerNormFusion"),
    "skip_layer_norm_fusion": (*_runtime("SkipLayerNormFusion"), "transformer.skip_layer_norm"),
    "static_split_to_slice": ("split_to_slice",),
    "transpose_optimizer": _runtime("TransposeOptimizer"),
}
LOSSY_OPTIM = ("gelu_approximation",)

# The runtime applies these as rules within one optimizer, so none has a knob of its own.
OPTIM_RULES = (
    "conv_add_fusion",
    "conv_bn_fusion",
    "conv_mul_fusion",
    "expand_elimination",
    "gemm_sum_fusion",
    "gemm_transpose_fusion",
    "matmul_bn_fusion",
    "not_where_fusion",
    "pad_fusion",
    "slice_elimination",
    "unsqueeze_elimination",
)

# winml's "static" is its newer name for "qdq"; it has no mode with integer operators.
MODES = {
    "qdq": "static_qdq",
    "static": "static_qdq",
    "dynamic": "dynamic",
    "rtn": "weight_only",
    "fp16": "float16",
}

QUANT = {
    "weight_type": "quantize.weight_type",
    "activation_type": "quantize.activation_type",
    "calibration_method": "quantize.calibration",
    "samples": "quantize.samples",
    "per_channel": "quantize.per_channel",
    "symmetric": "quantize.symmetric",
    "reduce_range": "quantize.reduce_range",
    "rtn_bits": "quantize.bits",
    "rtn_block_size": "quantize.block_size",
    "rtn_accuracy_level": "quantize.accuracy_level",
}

WEIGHT_SYMMETRIC = "quantize.weight_symmetric"
OPERATORS = "quantize.operators"
EMBEDDINGS = "quantize.embeddings"
FAMILIES = {"matmul": ("MatMul", "Gemm"), "conv": ("Conv",)}
TABLES = "Gather"

# What winml's quantizer comes to, where a knob's default does more than it.
PLAIN = {
    "quantize.per_row": False,
    "quantize.smoothing": 0,
    "quantize.outliers": 0,
    "quantize.steering": 0,
}
