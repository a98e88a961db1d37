"""Reading a vitisai_config.json into the whole document that the provider needs.

https://vitisai.docs.amd.com/projects/gen2/en/latest/docs/model_compilation/ep-config-file.html
"""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from autotune.configs.fields import Table, bad_value, parsed, refuse_misspelt, unknown_fields
from autotune.errors import InputError, unknown_name
from autotune.settings import word
from autotune.space.catalog import read_catalog
from autotune.space.knob import Knob
from autotune.spec import Imported
from autotune.targets.document import lookup
from autotune.targets.profile import profiles

TARGET = "vitisai"
NAME = "vitisai_config.json"
PARTITION = "vaiml_partition"
OPTIONS = "vaiml_config"
KEYS = ("passes", "target", "targets", OPTIONS)

_ALIASES = {"fe_experiment": "fe_args", "experiments": "group_args"}
# The catalog's bounds are those of the largest part.
_SMALL_PARTS = re.compile(r"t20|3558", re.IGNORECASE)
_SMALL_PART_LIMITS = {"dp_size": 6, "tp_size": 6}
_CONSENT = {
    "use-accurate-mode": "trades speed for accuracy",
    "indices-are-positive": "gives wrong results for a negative Gather index",
    "unsafe-math-optimizations": "allows rewrites that round differently",
    "qdq-tolerant-check": "accepts quantization round trips that are not exact",
    "qdq-fold-tolerant-check": "folds quantization round trips that are not exact",
    "freeze-fusion": "changes the types that operators compute in",
    "freeze-dtype": "changes the types that operators compute in",
    **dict.fromkeys(
        (
            "edge-quantization-in-rt",
            "input-quantization-in-rt",
            "output-dequantization-in-rt",
            "layout-transformation-in-rt",
            "enable-input-without-rt-support",
            "enable-output-without-rt-support",
            "force-c4-in-rt",
        ),
        "changes what the deployment must do with inputs or outputs",
    ),
    "enable_f32_to_bf16_conversion": "rounds float32 to bfloat16",
    "enable_f32_to_f16_conversion": "rounds float32 to float16",
    "enable_f16_to_bf16_conversion": "rounds float16 to bfloat16",
}
_AGAINST_OFFLOAD = (
    "small-tensor-threshold-unwrapping",
    "ops-blocklist",
    "unwrap-input-onnx-edge-by-op-type",
    "unwrap-output-onnx-edge-by-op-type",
    "unwrap-kernels-tgs-from-edges",
)

_Text = Annotated[str, Field(min_length=1)]


class _CustomOp(Table):
    op_config: _Text


class _Options(Table):
    """The options that no knob describes. Near names are listed so as not to look misspelt."""

    device: str | None = None
    keep_outputs: bool = False
    fe_args: str = ""
    group_args: Any = None
    custom_ops: dict[str, _CustomOp] = Field(default_factory=dict)
    enable_f16_to_bf16_conversion: bool = False
    enable_f32_to_f16_conversion: bool = False
    experiment_features: list[str] = Field(default_factory=list)
    logging_level: str = ""
    log_level: str = ""


class _Pass(Table):
    name: _Text
    plugin: _Text
    vaiml_config: dict[str, Any] = Field(default_factory=dict)


class _Target(Table):
    name: _Text
    passes: list[str] = Field(alias="pass")


class _File(Table):
    passes: list[_Pass] = Field(default_factory=list)
    target: str | None = None
    targets: list[_Target] | None = None
    vaiml_config: dict[str, Any] = Field(default_factory=dict)
    custom_ops: dict[str, Any] = Field(default_factory=dict)


def read_vitisai(original: dict[str, Any], folder: Path) -> Imported:
    """Complete and check the user's file. Fields that are not known here pass through."""
    unknown = unknown_fields(parsed(_File, original))
    # A release's own file has dozens of passes with the same few fields.
    unchecked = [*dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in unknown)]
    document = copy.deepcopy(original)
    if _uses_int8_compiler(document):
        notices = [
            f"The file's target has no pass with the plugin {_base_pass(PARTITION)['plugin']}, so "
            "it is used as it is. The model and the provider's options are searched."
        ]
    else:
        notices = [*_complete_passes(document), *_complete_targets(document)]
        notices += _name_partition(document)
        where = f"passes.{PARTITION}.{OPTIONS}"
        options = lookup(document, f"passes.{PARTITION}").setdefault(OPTIONS, {})
        _gather(document, options)
        _resolve_aliases(options, where)
        unchecked += _check_options(options, where)
        notices += _anchor_custom_ops(options, folder) + _warnings(options)
    if unchecked:
        notices.append(f"Passed to the compiler unchecked: {', '.join(unchecked)}.")
    return Imported(
        format="vitisai",
        document=original,
        settings={"ep": TARGET, "ep_document": document},
        notices=tuple(notices),
    )


def _uses_int8_compiler(document: dict[str, Any]) -> bool:
    """Tell whether a file runs other passes than those of the compiler that its knobs are for."""
    steps = lookup(document, f"targets.{document.get('target')}.pass")
    run = [p for p in document.get("passes", ()) if steps is None or p["name"] in steps]
    others = {entry["plugin"] for entry in run} - {_base_pass("init")["plugin"]}
    return (
        bool(others) and _base_pass(PARTITION)["plugin"] not in others and OPTIONS not in document
    )


def _base_pass(name: str) -> dict[str, Any]:
    return copy.deepcopy(dict(lookup(profiles()[TARGET].document, f"passes.{name}")))


def _unique(entries: list[dict[str, Any]], field: str) -> list[str]:
    names = [entry["name"] for entry in entries]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"'{field}' has two entries named '{twice}'. Rename one.")
    return names


def _complete_passes(document: dict[str, Any]) -> list[str]:
    passes = document.setdefault("passes", [])
    plugins = {entry["plugin"] for entry in passes}
    first, partition = _base_pass("init"), _base_pass(PARTITION)
    added = []
    if partition["plugin"] not in plugins:
        passes.append(partition)
        added.append(PARTITION)
    if first["plugin"] not in plugins:
        passes.insert(0, first)
        added.insert(0, first["name"])
        for target in document.get("targets") or ():
            if first["name"] not in target["pass"]:
                target["pass"].insert(0, first["name"])
    _unique(passes, "passes")
    return [f"Added to 'passes': {', '.join(added)}."] if added else []


def _complete_targets(document: dict[str, Any]) -> list[str]:
    passes = [entry["name"] for entry in document["passes"]]
    added = [f"'{key}'" for key in ("target", "targets") if not document.get(key)]
    name = document.get("target") or profiles()[TARGET].document["target"]
    document["targets"] = document.get("targets") or [{"name": name, "pass": passes}]
    names = _unique(document["targets"], "targets")
    document["target"] = document.get("target") or (names[0] if len(names) == 1 else name)
    if document["target"] not in names:
        raise InputError(f"'target': {unknown_name('entry of targets', name, names)}")
    chosen = next(target for target in document["targets"] if target["name"] == document["target"])
    for step in chosen["pass"]:
        if step not in passes:
            raise InputError(
                f"'targets.{chosen['name']}.pass': {unknown_name('pass', step, passes)}"
            )
    why = "without which the provider finds no target"
    return [f"Added {' and '.join(added)}, {why}."] if added else []


def _name_partition(document: dict[str, Any]) -> list[str]:
    """Knobs find the pass by its usual name, which is only a label to the provider."""
    plugin = _base_pass(PARTITION)["plugin"]
    steps = next(t["pass"] for t in document["targets"] if t["name"] == document["target"])
    run = [p for p in document["passes"] if p["plugin"] == plugin and p["name"] in steps]
    if len(run) != 1:
        raise InputError(
            f"'targets.{document['target']}.pass' must name one pass with the plugin {plugin}, "
            f"and names {len(run)}."
        )
    if (old := run[0]["name"]) == PARTITION:
        return []
    swap = {old: PARTITION, PARTITION: old}
    for entry in document["passes"]:
        entry["name"] = swap.get(entry["name"], entry["name"])
    for target in document["targets"]:
        target["pass"] = [swap.get(step, step) for step in target["pass"]]
    return [f"The pass '{old}' is renamed '{PARTITION}'."]


def _gather(document: dict[str, Any], options: dict[str, Any]) -> None:
    """Move options from the top of the file into the pass, where the compiler reads them."""
    loose = document.pop(OPTIONS, {})
    if "custom_ops" in document:
        loose["custom_ops"] = document.pop("custom_ops")
    for key, value in loose.items():
        if options.setdefault(key, value) != value:
            raise InputError(f"'{key}' differs between the pass and the top level. Keep one.")


def _resolve_aliases(options: dict[str, Any], where: str) -> None:
    for alias, key in _ALIASES.items():
        if alias in options:
            value = options.pop(alias)
            if options.setdefault(key, value) != value:
                raise InputError(
                    f"'{where}.{alias}' is another name for '{key}', which has a different "
                    f"value. Keep '{key}'."
                )


def _check_options(options: dict[str, Any], where: str) -> list[str]:
    """Hold each option to its knob's type and range, and list those that nothing describes."""
    knobs = {
        knob.document.rpartition(".")[2]: knob
        for knob in read_catalog(TARGET).knobs
        if knob.document and not knob.document.endswith(tuple(_Options.model_fields))
    }
    known = [*knobs, *_Options.model_fields, *_ALIASES]
    refuse_misspelt(options, known, where)
    device = (parsed(_Options, options, where).device or "").strip()
    if "device" in options:
        if not device:
            raise bad_value(f"{where}.device", options["device"], "name the part, or leave it out")
        options["device"] = device
    for key in [key for key in options if key in knobs]:
        options[key] = _checked(knobs[key], options[key], f"{where}.{key}")
    for key, limit in _SMALL_PART_LIMITS.items():
        if _SMALL_PARTS.search(device) and options.get(key, 0) > limit:
            raise bad_value(f"{where}.{key}", options[key], f"{device} takes at most {limit}")
    return [f"{OPTIONS}.{key}" for key in options if key not in known]


def _checked(knob: Knob, value: object, field: str) -> object:
    if knob.type == "choice":
        if word(value) not in knob.choices:
            raise bad_value(field, value, f"choose from {', '.join(map(str, knob.choices))}")
        return word(value)
    if knob.type == "bool" and not isinstance(value, bool):
        raise bad_value(field, value, "it should be true or false")
    if knob.bounds and not (type(value) is int and knob.bounds[0] <= value <= knob.bounds[1]):
        low, high = knob.bounds
        raise bad_value(field, value, f"it should be a whole number from {low} to {high}")
    return value


def _anchor_custom_ops(options: dict[str, Any], folder: Path) -> list[str]:
    """A file that is not here may be on the board, so its path stays as it was written."""
    notices = []
    for name, entry in options.get("custom_ops", {}).items():
        path = folder / entry["op_config"]
        try:
            found = path.is_file()
        except OSError:
            found = False
        if found:
            entry["op_config"] = str(path.resolve())
        else:
            notices.append(
                f"custom_ops.{name}.op_config names {entry['op_config']}, which is not on this "
                "machine. The compiler needs it where the model runs."
            )
    return notices


def _warnings(options: dict[str, Any]) -> list[str]:
    flags = dict(
        flag.lstrip("-").partition("=")[::2] for flag in options.get("fe_args", "").split()
    )
    on = [key for key, value in (options | flags).items() if word(str(value)) not in ("0", "false")]
    consent = [
        f"{key} {_CONSENT[key]}, which needs consent. The file sets it, so it holds for both sides."
        for key in on
        if key in _CONSENT
    ]
    if "device" not in options:
        consent.append("No device is named. Ryzen AI finds its own; a Versal part needs one.")
    return consent + [
        f"{key} keeps work on the CPU, against --objective offload."
        for key in on
        if key in _AGAINST_OFFLOAD
    ]
