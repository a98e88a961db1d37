"""The rewrites of slow operators, by their place in a build."""

from autotune.transforms.base import Transform
from autotune.transforms.operators.activations import fast_activations
from autotune.transforms.operators.broadcasts import fast_broadcasts
from autotune.transforms.operators.channels import pad_channels
from autotune.transforms.operators.convolutions import merge_groups, planar_convs
from autotune.transforms.operators.einsum import einsum_matmul
from autotune.transforms.operators.fourier import fourier_matmul
from autotune.transforms.operators.pools import fast_pools
from autotune.transforms.operators.reductions import fast_reductions, fast_softmax
from autotune.transforms.operators.resizes import fast_resizes
from autotune.transforms.operators.skip_norms import split_skip_norms
from autotune.transforms.operators.transposes import fast_transposes

# Attention and the other patterns are recognized by their MatMuls, and a fusion may be chosen anew.
BEFORE_FUSION: dict[str, Transform] = {
    "einsum_matmul": einsum_matmul,
    "split_skip_norms": split_skip_norms,
}
# These take apart the operators that other transforms look for, so they come after them.
AFTER_REWRITES: dict[str, Transform] = {
    "fourier_matmul": fourier_matmul,
    "planar_convs": planar_convs,
    "merge_groups": merge_groups,
    "pad_channels": pad_channels,
    "fast_pools": fast_pools,
    "fast_resizes": fast_resizes,
    "fast_activations": fast_activations,
    "fast_softmax": fast_softmax,
    "fast_reductions": fast_reductions,
    "fast_transposes": fast_transposes,
    "fast_broadcasts": fast_broadcasts,
}
TRANSFORMS = BEFORE_FUSION | AFTER_REWRITES
