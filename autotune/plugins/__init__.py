"""What a separately installed package can add to autotune. docs/extending.md shows how.

The package's entry point in the group `autotune.plugins` names a `Plugin`. Every command imports
that module, so it must not import onnx or onnxruntime: rewrites and kernels are named by their
import path, and loaded in the builder process. They use `autotune.plugins.graph`, and their tests
use `autotune.plugins.contracts`. The other modules of this package are internal.
"""

from autotune.plugins.parts import Kernel, Measurement, Objective, Plugin, Rewrite, Sampler, Target

__all__ = ["Kernel", "Measurement", "Objective", "Plugin", "Rewrite", "Sampler", "Target"]
