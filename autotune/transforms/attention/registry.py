"""The transforms of attention, by their place in a build."""

from autotune.transforms.attention.fuse import fuse_attention
from autotune.transforms.attention.rotary import fuse_rotary
from autotune.transforms.base import Transform
from autotune.transforms.rewrites.transformer_fusion import transformer_fusion

BEFORE_REWRITES: dict[str, Transform] = {"transformer": transformer_fusion}
AFTER_PADDING: dict[str, Transform] = {"fuse_rotary": fuse_rotary, "fuse_attention": fuse_attention}
