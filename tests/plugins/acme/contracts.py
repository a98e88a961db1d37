"""The contract tests, as this plugin's author would write them."""

import pytest

from autotune.plugins import contracts
from tests.plugins.installing import power_model


@pytest.mark.parametrize("name", ["unroll"])
class TestRewrite(contracts.RewriteContract):
    def matches(self, name):
        return [power_model(4), power_model(5)]

    def near_misses(self, name):
        return [power_model(4.5), power_model(6)]


@pytest.mark.parametrize("name", ["halves"])
class TestKernel(contracts.KernelContract):
    pass


@pytest.mark.parametrize("name", ["acme_cpu"])
class TestTarget(contracts.TargetContract):
    pass


@pytest.mark.parametrize("name", ["steady"])
class TestObjective(contracts.ObjectiveContract):
    pass


@pytest.mark.parametrize("name", ["last"])
class TestSampler(contracts.SamplerContract):
    pass
