"""The sampler, replayed on tables that were recorded from real models."""

from pathlib import Path
from statistics import fmean

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("tables/*.json")), ids=lambda p: p.stem)
def test_it_gets_further_than_random_search_and_plain_tpe(path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import samplers

    table = samplers.Table.read(path)
    reached = {
        name: fmean(
            samplers.play(table, strategy, seed)[-1] for seed in range(samplers.KERNEL_CALIBRATION)
        )
        for name, strategy in samplers.STRATEGIES.items()
    }
    assert reached.pop("autotune") > max(reached.values())
