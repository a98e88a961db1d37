"""Every whole-graph transform, by stage, in the fixed order of application.

One rewrite can uncover the next one's pattern, so a survey has to apply them in turn to one
model: the table that `fold_table` folds into may be the one that `one_hot_gather` made.
"""

from __future__ import annotations

from autotune.native.settings import NATIVE
from autotune.transforms import from_plugins
from autotune.transforms.attention import registry as attention
from autotune.transforms.base import Transform
from autotune.transforms.lowering.clamp_masks import clamp_masks
from autotune.transforms.lowering.drop_nan_guards import drop_nan_guards
from autotune.transforms.lowering.freeze_shapes import freeze_shapes
from autotune.transforms.lowering.lower_rank import lower_rank
from autotune.transforms.lowering.slice_to_split import slice_to_split
from autotune.transforms.lowering.split_operators import split_operators
from autotune.transforms.lowering.split_to_slice import split_to_slice
from autotune.transforms.operators import registry as operators
from autotune.transforms.padding import registry as padding
from autotune.transforms.quantization import registry as quantization
from autotune.transforms.quantization.stage import quantize
from autotune.transforms.rewrites.absorb_projection import absorb_projection
from autotune.transforms.rewrites.bias_row import bias_row
from autotune.transforms.rewrites.feed_forward_convs import feed_forward_convs
from autotune.transforms.rewrites.fold_affine import fold_affine
from autotune.transforms.rewrites.fold_table import fold_table
from autotune.transforms.rewrites.freeze_weights import freeze_weights
from autotune.transforms.rewrites.fuse_gelu import fuse_gelu
from autotune.transforms.rewrites.fuse_norm import fuse_as_the_runtime, fuse_norm
from autotune.transforms.rewrites.one_hot_gather import one_hot_gather
from autotune.transforms.rewrites.onnxscript_optimizer import onnxscript_optimizer
from autotune.transforms.rewrites.pool_first import pool_first
from autotune.transforms.rewrites.push_slice import push_slice
from autotune.transforms.rewrites.separate_residual import separate_residual
from autotune.transforms.rewrites.simplify import simplify

FREEZE: dict[str, Transform] = {"freeze_shapes": freeze_shapes}
FUSE: dict[str, Transform] = {
    "freeze_weights": freeze_weights,
    **quantization.BEFORE_FUSION,
    "onnxscript": onnxscript_optimizer,
    **operators.BEFORE_FUSION,
    **attention.BEFORE_REWRITES,
}
REWRITE: dict[str, Transform] = {
    "simplify": simplify,
    "one_hot_gather": one_hot_gather,
    "fold_table": fold_table,
    "pool_first": pool_first,
    "fuse_gelu": fuse_gelu,
    "fuse_norm": fuse_norm,
    "fold_affine": fold_affine,
    "push_slice": push_slice,
    "absorb_projection": absorb_projection,
    "bias_row": bias_row,
    "separate_residual": separate_residual,
}
# These make lengths depend on values, after which the others could no longer tell them equal.
PADDING: dict[str, Transform] = padding.TRANSFORMS | attention.AFTER_PADDING
# Masks are recognized by their Softmax, so they come before it can be split.
LOWER: dict[str, Transform] = {
    "drop_nan_guards": drop_nan_guards,
    "clamp_masks": clamp_masks,
    **operators.AFTER_REWRITES,
    "feed_forward_convs": feed_forward_convs,
    "split_operators": split_operators,
    "lower_rank": lower_rank,
    "split_to_slice": split_to_slice,
    "slice_to_split": slice_to_split,
}
STAGED: dict[str, Transform] = FREEZE | FUSE | REWRITE | from_plugins.REWRITES | PADDING | LOWER
# Native kernels come last of all. This only prepares for them, and the pipeline does the rest.
STAGED[NATIVE] = fuse_as_the_runtime
# Quantization comes after the kernels, and the pipeline also gives it ranges and float nodes.
QUANTIZE = "quantize"
TRANSFORMS: dict[str, Transform] = STAGED | {QUANTIZE: quantize}
