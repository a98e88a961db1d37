"""The transforms of models that arrive quantized, in the order of application."""

from autotune.transforms.base import Transform

BEFORE_FUSION: dict[str, Transform] = {}
