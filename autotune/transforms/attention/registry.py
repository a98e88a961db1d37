"""The transforms of attention, by their place in a build."""

from autotune.transforms.attention.fuse import fuse_attention
from autotune.transforms.attention.norm_bias import fold_norm_bias
from autotune.transforms.attention.rotary import fuse_rotary
from autotune.transforms.base import Transform
from autotune.transforms.rewrites.transformer_fusion import transformer_fusion

BEFORE_REWRITES: dict[str, Transform] = {"transformer": transformer_fusion}
AFTER_PADDING: dict[str, Transform] = {
    "fold_norm_bias": fold_norm_bias,
    "fuse_rotary": fuse_rotary,
    "fuse_attention": fuse_attention,
}
