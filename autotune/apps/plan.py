"""What `tune` stores for a recording: which models get a study, with which settings and time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from autotune.apps.recording import INPUTS, MODEL, SESSION, RecordedModel, Recording
from autotune.bundle.contents import json_bytes, read
from autotune.disk import write_whole
from autotune.errors import InputError, quoted, unknown_name
from autotune.spec import Spec, as_given
from autotune.study.folder import PROGRAM_PLAN

DATABASE = "studies.db"
IN_PARTS = "Large batches are checked and timed in parts. `autotune run --compare` runs them whole."
# Settings that speak of one model, or that a recording gives itself.
_OF_ONE_MODEL = (
    *("inputs", "dataset", "samples", "task", "batch_size", "shape", "session", "config"),
    *("evaluator", "exclude", "load_calibration", "save_calibration", "limit", "storage"),
    "freeze_shapes",
)
# Settings whose keys are outputs.
_BY_OUTPUT = ("measure", "mask", "state")
# A model with less of the time cannot move the whole by the least gain that counts.
_LEAST_SHARE = 0.02
# A model with this share of the time first gets this many seconds, out of half the budget at most.
_BASE_FROM_SHARE, _BASE_SECONDS = 0.1, 60.0


class Plan(BaseModel):
    """The `recording`, relative to the plan where that can be, and the user's `settings`.

    `seconds` is each model's recorded time, and `skipped` says why a model has no study. The
    feeds of those `in_parts` were cut from larger batches.
    """

    version: Literal[1] = 1
    recording: str
    settings: dict[str, Any]
    budget: float
    program_seconds: float
    seconds: dict[str, float]
    skipped: dict[str, str]
    in_parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: Path, folder: Path, settings: Mapping[str, Any]) -> Plan:
        """Check the settings against a recording, and choose the models to tune."""
        given, recording = as_given(settings), Recording.read(source)
        given.pop("out", None)
        if own := [name for name in _OF_ONE_MODEL if name in given]:
            one = source / next(iter(recording.models))
            words = [one / MODEL, "--inputs", one / INPUTS, "--session", one / SESSION]
            raise InputError(
                f"--{own[0].replace('_', '-')} does not apply to a recording. To tune one of its "
                f"models alone: {quoted(['autotune', 'tune', *map(str, words)])}"
            )
        spec = Spec.parse(given | {"model": source})
        if spec.objective[0] != "latency":
            raise InputError(
                "A recording is tuned for latency, which has to be the first objective."
            )
        outputs = {"*", *(name for model in recording.models.values() for name in model.outputs)}
        for name in {key for table in _BY_OUTPUT for key in getattr(spec, table)} - outputs:
            raise unknown_name("output", name, outputs)
        least = _LEAST_SHARE * recording.model_seconds
        skipped = {
            name: model.unusable or f"it takes less than {_LEAST_SHARE:.0%} of the time"
            for name, model in recording.models.items()
            if model.unusable or model.seconds < least
        }
        same_drive = source.anchor == folder.anchor
        return cls(
            recording=os.path.relpath(source, folder) if same_drive else str(source),
            settings=spec.model_dump(mode="json", include=given.keys() - {"budget"}),
            budget=spec.budget,
            program_seconds=recording.seconds,
            seconds={name: model.seconds for name, model in recording.models.items()},
            skipped=skipped,
            in_parts=tuple(name for name, model in recording.models.items() if model.in_parts),
        )

    @classmethod
    def read(cls, folder: Path) -> Plan:
        """Read the plan in a folder."""
        return read(cls, folder / PROGRAM_PLAN)

    def write(self, folder: Path) -> None:
        """Store it."""
        write_whole(folder / PROGRAM_PLAN, json_bytes(self.model_dump(mode="json")))

    @property
    def tuned(self) -> list[str]:
        """The models that get a study, the slowest first."""
        return [name for name in self.seconds if name not in self.skipped]


@dataclass(frozen=True)
class ModelStudy:
    """The arguments of one model's study, and what to tell the user of them."""

    model: Path
    settings: dict[str, Any]
    notices: tuple[str, ...]

    @classmethod
    def of(cls, plan: Plan, folder: Path, name: str) -> ModelStudy:
        """Give a model its recorded feeds, session and state, and the settings that concern it."""
        source = (folder / plan.recording).resolve()
        recorded, given = Recording.read(source).models[name], dict(plan.settings)
        for table in given.keys() & set(_BY_OUTPUT):
            own = {key: v for key, v in given[table].items() if key in ("*", *recorded.outputs)}
            given[table] = {k: v for k, v in own.items() if table != "mask" or v in recorded.inputs}
        settings = given | {
            "inputs": source / name / INPUTS,
            "session": source / name / SESSION,
            "state": recorded.state | given.get("state", {}),
            "out": folder / name,
            # One database, so that one dashboard shows them all.
            "storage": f"sqlite:///{folder / DATABASE}",
        }
        runner, notices = ({}, ()) if "runner" in given else _runtime(recorded)
        notices += (IN_PARTS,) * recorded.in_parts
        return cls(source / name / MODEL, settings | runner, notices)


def is_program(folder: Path | str) -> bool:
    """Tell whether `tune` wrote a folder for a recording."""
    return (Path(folder).expanduser() / PROGRAM_PLAN).is_file()


def share_of_budget(seconds_left: float, weights: list[float]) -> float:
    """Give the seconds for the first of the studies that are left, which weigh this much."""
    large = [weight >= _BASE_FROM_SHARE * sum(weights) for weight in weights]
    base = min(_BASE_SECONDS, seconds_left / (2 * max(1, sum(large))))
    return base * large[0] + (seconds_left - base * sum(large)) * weights[0] / sum(weights)


def _runtime(recorded: RecordedModel) -> tuple[dict[str, str], tuple[str, ...]]:
    """Measure on the program's own runtime where that is another than the one installed here."""
    own = {each.name: each.version for each in metadata.distributions(name="onnxruntime")}
    if recorded.onnxruntime in own.values():
        return {}, ()
    python, found = Path(recorded.python), f"The program ran on onnxruntime {recorded.onnxruntime}"
    if python.is_file() and python.name.lower().startswith(("python", "pypy")):
        return {"runner": quoted([str(python)])}, (f"{found}, so the models run in {python}.",)
    return {}, (f"{found}, in a Python that is not here. --runner names one that has it.",)
