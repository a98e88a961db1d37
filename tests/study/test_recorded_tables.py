"""The sampler, replayed on tables that were recorded from real models."""

from pathlib import Path
from statistics import fmean

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("tables/*.json")), ids=lambda p: p.stem)
def test_it_gets_as_far_as_random_search_and_tpe(path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import samplers

    table = samplers.Table.read(path)
    reached = {
        name: fmean(samplers.play(table, sampler, seed, 30)[-1] for seed in range(5))
        for name, sampler in samplers.SAMPLERS.items()
    }
    assert reached.pop("autotune") > max(reached.values()) - samplers.NOISE / 2
