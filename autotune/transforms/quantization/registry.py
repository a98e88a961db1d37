"""The transforms of models that arrive quantized, in the order of application."""

from autotune.transforms.base import Transform
from autotune.transforms.quantization.expand_weights import expand_weights, float_products
from autotune.transforms.quantization.float_convolutions import float_convolutions
from autotune.transforms.quantization.int8_activations import int8_activations
from autotune.transforms.quantization.unsigned_activations import unsigned_activations

BEFORE_FUSION: dict[str, Transform] = {
    "expand_weights": expand_weights,
    "float_products": float_products,
    "float_convolutions": float_convolutions,
    "unsigned_activations": unsigned_activations,
    "int8_activations": int8_activations,
}
