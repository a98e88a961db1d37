"""The transforms that skip padding, in the order of application."""

from autotune.transforms.base import Transform
from autotune.transforms.rewrites.pack_tokens import pack_tokens
from autotune.transforms.rewrites.skip_masked_keys import skip_masked_keys
from autotune.transforms.rewrites.trim_padding import trim_padding

TRANSFORMS: dict[str, Transform] = {
    "pack_tokens": pack_tokens,
    "trim_padding": trim_padding,
    "skip_masked_keys": skip_masked_keys,
}
