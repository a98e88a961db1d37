"""Every setting, once: its type, its default, how its text is read, and its flag.

`--help` imports this module, so it does not import pydantic. `autotune.spec` validates with it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal

Value = bool | int | float | str

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
PATHS = {
    *("model", "out", "inputs", "dataset", "config", "recipe", "evaluator_folder"),
    *("load_calibration", "save_calibration", "warm_start", "custom_ops"),
    *("session", "hub_folder", "ep_library"),
}
# Groups of settings that several commands take.
TARGET = ("ep", "ep_option", "ep_library", "threads", "session", "runner", "custom_ops")
FEEDS = ("inputs", "dataset", "batch_size", "shape")
QUALITY = ("quality", "measure", "mask", "state", "evaluator", "max_drop", "lower_is_better")
BUILD_SETTINGS = ("out", *TARGET, "context", *FEEDS, *QUALITY, "objective", "leave_out")
_DURATION_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")


@dataclass(frozen=True)
class Flag:
    """A setting's option on the command line. A switch has no metavar."""

    metavar: str
    help: str


class _Read:
    """Pydantic's `Field(**bounds)` and `BeforeValidator(read)`, imported once they are used."""

    def __init__(self, read: Callable[[Any], object] = lambda given: given, **bounds: Any) -> None:
        self._read, self._bounds = read, bounds

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator, Field

        return handler.generate_schema(
            Annotated[source, Field(**self._bounds), BeforeValidator(self._read)]
        )


def _duration(given: object) -> object:
    if not isinstance(given, str):
        return given
    text = given.strip().lower()
    parts = _DURATION_PART.findall(text)
    units = [unit for _, unit in parts]
    ambiguous = len(parts) > 1 and "" in units
    if not parts or ambiguous or _DURATION_PART.sub("", text) or set(units) - set(_SECONDS):
        raise ValueError("write a duration such as 90s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _bytes(given: object) -> object:
    if str(given).strip().isdecimal() and int(str(given)) >= BYTES["mb"]:
        return int(str(given))
    match = re.fullmatch(r"(\d*\.?\d+)\s*([kmg]i?)b?", str(given).strip().lower())
    if not match:
        raise ValueError("write an amount with its unit, such as 800MB or 4GB")
    return int(float(match[1]) * BYTES[f"{match[2]}b"])


def listed(given: object) -> object:
    items = [given] if isinstance(given, str | Path) else given
    return [str(item) for item in items] if isinstance(items, list | tuple) else given


def word(given: Any) -> Any:
    """Read a name in any letter case."""
    return given.strip().lower() if isinstance(given, str) else given


def _words(given: object) -> object:
    items = listed(given)
    if not isinstance(items, list):
        return given
    return list(dict.fromkeys(word(each) for item in items for each in item.split(",")))


def _targets(given: object) -> object:
    """Join several names with commas."""
    names = _words(given)
    return ",".join(filter(None, names)) if isinstance(names, list) else given


def _assignments(given: object) -> object:
    """Accept `KEY=VALUE` strings, or a table whose dotted keys TOML has nested."""
    if isinstance(given, Mapping):
        flat: dict[str, object] = {}
        for key, value in given.items():
            nested = _assignments(value) if isinstance(value, Mapping) else {"": value}
            assert isinstance(nested, dict)
            flat |= {f"{key}.{rest}" if rest else key: item for rest, item in nested.items()}
        return flat
    items = listed(given)
    if not isinstance(items, list):
        return given
    if not all("=" in item for item in items):
        raise ValueError("write each one as NAME=VALUE")
    pairs = (item.split("=", 1) for item in items)
    return {key.strip(): value.strip() for key, value in pairs}


def _extents(given: object) -> object:
    if isinstance(given, int):
        return (given,)
    if not isinstance(given, str):
        return given
    if not re.fullmatch(r"\d+(\s*[xX,]\s*\d+)*", given):
        raise ValueError("write a size such as 128, or a shape such as 1x3x224x224")
    return tuple(map(int, re.findall(r"\d+", given)))


def _quality(given: object) -> object:
    if word(given) in ("strict", "close"):
        return word(given)
    try:
        limit = float(str(given))
    except ValueError:
        raise ValueError("choose strict, close or a number such as 0.01") from None
    if not 0 < limit < 1:
        raise ValueError("a limit is a relative error between 0 and 1, such as 0.01")
    return limit


def _factor(given: object) -> object:
    if isinstance(given, str) and (percent := re.fullmatch(r"\s*(\d+\.?\d*)\s*%\s*", given)):
        return float(percent[1]) / 100
    return word(given).removesuffix("x") if isinstance(given, str) else given


def _whole(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("write a whole number")
    return int(given) if isinstance(given, Integral) else given


def _evaluator(given: object) -> object:
    if not re.fullmatch(r".+\.py:\w+", str(given)):
        raise ValueError("write FILE.py:FUNCTION")
    return given


def _drop(given: object) -> object:
    text = str(given).replace(" ", "")
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?%?", text):
        raise ValueError("write an absolute drop such as 0.005, or a relative one such as 1%")
    return text


Duration = Annotated[float, _Read(_duration, gt=0, allow_inf_nan=False)]
Count = Annotated[int, _Read(_whole, ge=1)]
Names = Annotated[tuple[str, ...], _Read(listed)]
Paths = Annotated[tuple[Path, ...], _Read(listed)]
Assignments = Annotated[dict[str, Value], _Read(_assignments)]
Extents = Annotated[tuple[Annotated[int, _Read(ge=0)], ...], _Read(_extents)]


class Settings:
    """The fields of a `Spec`. docs/settings.md describes each one."""

    model: Annotated[Path, Flag("FILE", "The model.")]
    out: Annotated[Path | None, Flag("DIR", "The study's folder. Default: NAME.autotune.")] = None
    storage: Annotated[
        str | None, Flag("URL", "A postgresql:// database that workers on other machines can join.")
    ]
    custom_ops: Annotated[
        Paths, Flag("LIBRARY", "A shared library of the model's own operators. Repeatable.")
    ] = ()

    ep: Annotated[
        str,
        _Read(_targets),
        Flag("NAME", "The target. Default: cpu. For `tune`, also several, or auto."),
    ] = "cpu"
    ep_library: Annotated[
        Path | None, Flag("PATH", "The library of a plugin provider, such as Windows ML's.")
    ] = None
    ep_option: Annotated[
        Assignments, Flag("KEY=VALUE", "A provider option, for the baseline too. Repeatable.")
    ] = {}
    ep_document: dict[str, Any] = {}
    threads: Annotated[
        Count | None, Flag("N", "Threads, for the baseline too. Default: searched.")
    ] = None
    session: Annotated[
        Any, Flag("FILE.json", "The settings of your own session, which is then the baseline.")
    ]
    runner: Annotated[
        Annotated[str, _Read(pattern=r"\S")] | None,
        Flag("CMD", "Starts the Python that runs the models, such as 'ssh board python3'."),
    ] = None
    context: Annotated[
        Literal["embedded", "external", "off"],
        _Read(word),
        Flag("embedded|external|off", "How a compiled model is stored. Default: embedded."),
    ] = "embedded"
    require_offload: Annotated[bool, Flag("", "Reject any node left on the CPU.")] = False
    freeze_shapes: Annotated[bool, Flag("", "Allow fixing free axes at the feeds' sizes.")] = False
    config: Annotated[
        Any, Flag("FILE.json", "A winml build config or a vitisai_config.json to keep to.")
    ]

    inputs: Annotated[
        Path | None, Flag("FILE.npz|DIR", "Complete feeds, keyed by input name. Default: made up.")
    ] = None
    dataset: Annotated[Path | None, Flag("FILE.npz", "Samples stacked on axis 0.")] = None
    samples: Annotated[
        Annotated[str, _Read(str)] | None,
        Flag("FILE|DIR|NAME", "Raw text, pairs, images or sound, for a model from the hub."),
    ] = None
    task: Annotated[
        str | None, _Read(word), Flag("NAME", "What a model from the hub is for. Default: found.")
    ] = None
    trust_remote_code: Annotated[bool, Flag("", "Run the code in a model's repository.")] = False
    hub_folder: Path | None = None
    batch_size: Annotated[
        Count | None, Flag("N", "The batch size for --dataset, --samples or made-up feeds.")
    ] = None
    shape: Annotated[
        dict[str, Extents],
        _Read(_assignments),
        Flag("NAME=...", "For made-up feeds: length=128 or pixels=1x3x224x224. Repeatable."),
    ] = {}
    distribution: Annotated[
        Literal["normal", "uniform"],
        _Read(word),
        Flag("normal|uniform", "Of made-up floats. Default: normal."),
    ] = "normal"

    quality: Annotated[
        Literal["strict", "close"] | float,
        _Read(_quality),
        Flag(
            "strict|close|NUMBER", "The relative error allowed: strict 0.001 (default), close 0.05."
        ),
    ] = "strict"
    measure: Annotated[
        Assignments,
        Flag("OUTPUT=RULE", "error:0.01, cosine:0.999, top5:0.98, order, tokens or ignore."),
    ] = {}
    # Set where measures are given and no quality is, so that they decide what may be rounded.
    measures_decide: bool = False
    mask: Annotated[
        Assignments, Flag("OUTPUT=INPUT", "Ignore the positions where the input is zero.")
    ] = {}
    state: Annotated[
        Assignments, Flag("OUTPUT=INPUT", "An output that feeds back. Most are found by name.")
    ] = {}
    evaluator: Annotated[
        Annotated[str, _Read(_evaluator)] | None,
        Flag("FILE.py:FUNCTION", "Scores a session on your own task."),
    ] = None
    evaluator_folder: Path | None = None
    max_drop: Annotated[
        str,
        _Read(_drop),
        Flag("X|X%", "The loss of score allowed, absolute or relative. Default: 1%."),
    ] = "1%"
    lower_is_better: Annotated[bool, Flag("", "The evaluator returns a loss.")] = False

    criterion: Annotated[
        str, _Read(word), Flag("NAME", "Combines several timed shapes. Default: sum.")
    ] = "sum"
    limit: Annotated[
        Assignments, Flag("NAME=AMOUNT", "A constraint, such as size=25MB or tail=10ms.")
    ] = {}
    objective: Annotated[
        tuple[str, ...],
        _Read(_words, min_length=1),
        Flag(
            "NAME",
            "latency (default), tail, throughput, size, memory, startup, offload or compile.",
        ),
    ] = ("latency",)

    space: Annotated[
        Names,
        Flag(
            "NAME|FILE.toml",
            "Search only flags, fusion, quantization, kernels or placement; or add a catalog.",
        ),
    ] = ()
    set: Annotated[Assignments, Flag("KNOB=VALUE", "Pin a knob in every trial. Repeatable.")] = {}
    allow: Annotated[
        Names, Flag("KNOB", "Allow a knob that changes how the model is deployed.")
    ] = ()
    exclude: Annotated[Names, Flag("NODE", "Keep a node in float. Repeatable.")] = ()
    load_calibration: Annotated[
        Path | None, Flag("FILE.json", "Use saved activation ranges in place of collecting them.")
    ] = None
    save_calibration: Annotated[
        Path | None, Flag("FILE.json", "Write the activation ranges that the study collects.")
    ] = None

    budget: Annotated[
        Duration,
        Flag("TIME", "Wall time of this whole command, such as 90s or 1h30m. Default: 5m."),
    ] = 300
    quick: Annotated[
        bool, Flag("", "Try only the first informed recipe, checked and confirmed.")
    ] = False
    trials: Annotated[Count | None, Flag("N", "Stop once the study has this many trials.")] = None
    patience: Annotated[Count | None, Flag("N", "Stop after this many trials with no gain.")] = None
    goal: Annotated[
        Annotated[float, _Read(_factor, gt=0, allow_inf_nan=False)] | None,
        Flag("X", "Stop at this gain, or this share for offload."),
    ] = None
    trial_timeout: Annotated[
        Duration | None,
        Flag("TIME", "When a build, load or run counts as hung. Default: measured."),
    ] = None
    memory_limit: Annotated[
        Annotated[int, _Read(_bytes, ge=10**6)] | None,
        Flag("SIZE", "The most that one session may hold, such as 4GB. Default: 90% of all."),
    ] = None
    approve: Annotated[bool, Flag("", "Show each proposal and wait for an answer.")] = False
    max_changes: Annotated[
        Count | None, Flag("N", "Keep proposals within this many knobs of the best trial.")
    ] = None
    sampler: Annotated[
        str | None,
        _Read(word),
        Flag("NAME", "After the informed recipes, sample with tpe, random, nsgaii or a plugin's."),
    ] = None
    warm_start: Annotated[
        Paths, Flag("DIR", "Try the winning knobs of a study or bundle first.")
    ] = ()
    recipe: Path | None = None
    leave_out: Annotated[
        tuple[Literal["model", "inputs"], ...],
        _Read(_words),
        Flag("model|inputs", "Keep this out of the bundle. Repeatable."),
    ] = ()
    seed: Annotated[
        int, _Read(ge=0, lt=2**32), Flag("N", "Seeds the feeds and the sampler. Default: 0.")
    ] = 0
