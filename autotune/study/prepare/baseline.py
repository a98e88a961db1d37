"""The first stage: reading the model and its feeds, and what the user should know of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autotune.builder.cache import BuildCache
from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import Processes
from autotune.evaluate.records import Conditions
from autotune.model.facts import file_hash
from autotune.model.gather import load_feeds
from autotune.objective.rules import replaces_limit
from autotune.objective.task import Task
from autotune.plugins.versions import require_plugins
from autotune.space.from_plugins import study_plugins
from autotune.spec import Spec
from autotune.study.search.initial_recipes import wants_size
from autotune.study.state import Identity
from autotune.targets import availability


def read_inputs(
    processes: Processes, spec: Spec, earlier: Identity | None, folder: Path | None = None
) -> tuple[BuildCache, Identity]:
    """Read the model and the feeds, and give all that measurements of them will rest on."""
    model, task = processes.run(read_facts, spec.model), Task.of(spec)
    plugins = require_plugins(earlier.toolchain, "This study") if earlier else {}
    feeds = load_feeds(spec, model)
    if earlier and earlier.feeds != feeds.sha256:
        strided = load_feeds(spec, model, strided=True)
        feeds = strided if strided.sha256 == earlier.feeds else feeds
    return BuildCache(processes, model, feeds, folder), Identity(
        model=model.file.sha256,
        feeds=feeds.sha256,
        toolchain=processes.toolchain | plugins | study_plugins(spec),
        processor=processes.hardware,
        evaluator=file_hash(task.file) if task else "",
        libraries=tuple(library.sha256 for library in processes.target.libraries),
    )


def baseline_notices(spec: Spec, conditions: Conditions, processes: Processes) -> Iterator[str]:
    """Say what is unusual about a study, before it searches."""
    yield from conditions.notices
    yield from availability.notices(processes.target, processes.runtime)
    if "memory" in spec.aims and processes.runtime.accelerators:
        yield "Memory is the host's, and a GPU's too only where nvidia-smi lists the process."
    yield from spec.config.notices if spec.config else ()
    loosened = replaces_limit(spec.measure) or spec.evaluator or wants_size(spec.aims)
    if loosened and not spec.lossy and spec.searches:
        yield "Quantization is not searched at --quality strict; `close` allows it."
    if emulator := conditions.placement.emulator:
        yield (
            f"{conditions.placement.target} runs on {emulator} here. Placement and outputs are "
            "real; its times are not, so nothing is timed and nothing can be called faster."
        )
    if unfit := conditions.baseline.unfit:
        yield f"The baseline cannot be used: {unfit}."
