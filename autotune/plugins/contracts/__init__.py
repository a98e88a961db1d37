"""The tests that every rewrite, kernel, target, objective and sampler passes, ours included.

They need pytest. Subclass one in a test file, and give it the names of your installed parts:

    @pytest.mark.parametrize("name", ["my_kernel"])
    class TestKernel(KernelContract):
        pass
"""

from typing import TYPE_CHECKING

import pytest

from autotune._lazy import lazy_names

if TYPE_CHECKING:
    from autotune.plugins.contracts.kernel import KernelContract
    from autotune.plugins.contracts.objective import ObjectiveContract
    from autotune.plugins.contracts.rewrite import RewriteContract
    from autotune.plugins.contracts.sampler import SamplerContract
    from autotune.plugins.contracts.target import TargetContract

__all__ = [
    "KernelContract",
    "ObjectiveContract",
    "RewriteContract",
    "SamplerContract",
    "TargetContract",
]

_MODULES = {name: f"{__name__}.{name.removesuffix('Contract').lower()}" for name in __all__}
# A failed assertion shows its values only in modules that pytest heard of before their import.
pytest.register_assert_rewrite(*_MODULES.values(), f"{__name__}.graphs")
__getattr__ = lazy_names(_MODULES)
