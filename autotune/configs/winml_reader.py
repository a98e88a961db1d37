"""From a winml build config to a study's settings."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from autotune.configs import winml_knobs as tables
from autotune.configs.fields import Table, bad_value, parsed, refuse_misspelt, unknown_fields
from autotune.configs.winml_schema import QNN_ON_NPU, Build, Compile, EpConfig, Export, Quant
from autotune.errors import InputError
from autotune.space.catalog import read_catalog
from autotune.space.precision import OFF, QUANTIZE
from autotune.space.recipe import show
from autotune.spec import Imported, Value, anchored
from autotune.targets.profile import profiles, target_name

# Flags differ by a few letters, so only a very near name is taken for a typo.
_FLAG_LIKENESS = 0.9
_DATA_SOURCES = ("task", "model_name", "model_id", "model_type", "dataset_name")
_DATA_SET_PARTS = (("", "path"), (":", "name"), ("@", "split"))
_EXPORT_FIELDS = {"batch_size", "opset_version"}
_DEVICE_OPTION = "device_type"


def read_winml(document: dict[str, Any], folder: Path, *, exporting: bool = False) -> Imported:
    """Translate each section. `folder` is where the file's relative paths start."""
    build = parsed(Build, document)
    reader = _Reader(folder, exporting)
    reader.skip(unknown_fields(build), "autotune does not know it")
    used = reader.sources(build) if exporting else set()
    reader.skip(
        [name for key in build.loader or () if (name := f"loader.{key}") not in used],
        "the task chooses the class, and only --trust-remote-code runs a repository's code"
        if exporting
        else "the model is already ONNX",
    )
    if build.export:
        reader.export(build.export)
    reader.optim(build.optim or {})
    if build.skip_optimize:
        reader.skip(["skip_optimize"], "narrow the search with --space")
    if build.quant:
        reader.quant(build.quant)
    elif "quant" in document:
        reader.pins[QUANTIZE] = OFF
    if build.compile:
        reader.compile(build.compile)
    elif "compile" in document:
        reader.settings["context"] = "off"
    reader.skip(
        [name for key in build.eval or () if (name := f"eval.{key}") not in used],
        "a task is scored with --dataset and --evaluator",
    )
    settings = reader.settings | ({"set": reader.pins} if reader.pins else {})
    return Imported(
        format="winml",
        document=document,
        settings=anchored(settings, folder),
        notices=tuple(reader.notices),
        search=build.auto,
    )


def flag_name(key: str) -> str:
    """winml's commands spell a flag with hyphens, and its files with underscores."""
    return key.replace("-", "_")


def _given(table: Table, where: str, names: Collection[str]) -> list[str]:
    """Name those of these fields to which the file gives a value."""
    return [
        f"{where}.{field.alias or name}"
        for name, field in type(table).model_fields.items()
        if name in names and name in table.model_fields_set and getattr(table, name) is not None
    ]


class _Reader:
    """The settings, pins and notices that the sections add up to."""

    def __init__(self, folder: Path, exporting: bool) -> None:
        self.exporting = exporting
        self.folder = folder
        self.settings: dict[str, Any] = {}
        self.pins: dict[str, Value] = {}
        self.notices: list[str] = []

    def skip(self, fields: list[str], why: str) -> None:
        """Add a notice for the fields that have no effect, if there are any."""
        if names := list(dict.fromkeys(fields)):
            verb = "does" if len(names) == 1 else "do"
            self.notices.append(f"{', '.join(names)} {verb} not apply: {why}.")

    def sources(self, build: Build) -> set[str]:
        """Take the task and the data set of a model that is to be exported; name those fields."""
        quant, scoring = build.quant or Quant(), build.eval or {}
        if task := (build.loader or {}).get("task") or scoring.get("task") or quant.task:
            self.settings["task"] = task
        data = scoring.get("dataset")
        data = data if isinstance(data, dict) and data.get("path") else {"path": quant.dataset_name}
        if data["path"]:
            local = self.folder / _path(str(data["path"]))
            parts = (f"{mark}{data[key]}" for mark, key in _DATA_SET_PARTS if data.get(key))
            self.settings["samples"] = str(local) if local.exists() else "".join(parts)
        return {"loader.task", "eval.task", "eval.dataset"}

    def export(self, export: Export) -> None:
        if "batch_size" in export.model_fields_set:
            self.settings["batch_size"] = export.batch_size
        if self.exporting:
            self.skip(
                _given(export, "export", Export.model_fields.keys() - _EXPORT_FIELDS),
                "the preprocessor gives the inputs, and their batch and length stay free",
            )
            return
        shapes, unsized, values = {}, [], []
        for index, tensor in enumerate(export.input_tensors or ()):
            where = f"export.input_tensors.{index}"
            if any(type(size) not in (int, str, type(None)) for size in tensor.shape or ()):
                raise bad_value(f"{where}.shape", tensor.shape, "it should hold whole numbers")
            if tensor.name in shapes:
                raise InputError(f"'export.input_tensors' has '{tensor.name}' twice. Keep one.")
            sized = all(isinstance(size, int) and size >= 0 for size in tensor.shape or ())
            if tensor.name and tensor.shape and sized:
                shapes[tensor.name] = tensor.shape
            elif tensor.shape:
                unsized.append(f"{where}.shape")
            values += _given(tensor, "export.input_tensors", ("dtype", "value_range"))
        if shapes:
            self.settings["shape"] = shapes
        if export.dynamic_axes:
            self.skip(["export.dynamic_axes"], "every axis that is free in the model stays free")
        elif shapes or "batch_size" in self.settings:
            self.settings["freeze_shapes"] = True
        unused = Export.model_fields.keys() - {"batch_size", "input_tensors", "dynamic_axes"}
        self.skip(_given(export, "export", unused), "the model is already exported")
        self.skip(unsized, "a shape needs its input's name and a size for every axis")
        self.skip(values, "types come from the model, and values from --inputs or --dataset")

    def optim(self, given: dict[str, Any]) -> None:
        flags = {flag_name(key): value for key, value in given.items()}
        if len(flags) < len(given):
            raise InputError("'optim' has a flag twice, with hyphens and with underscores.")
        known = [*tables.OPTIM, *tables.OPTIM_RULES]
        refuse_misspelt(flags, known, "optim", _FLAG_LIKENESS)
        for flag, value in flags.items():
            if flag in known and not isinstance(value, bool):
                raise bad_value(f"optim.{flag}", value, "it should be true or false")
            self.pins |= dict.fromkeys(tables.OPTIM.get(flag, ()), value)
            if value and flag in tables.LOSSY_OPTIM:
                self.settings["quality"] = "close"
        self.skip(
            [f"optim.{flag}" for flag in flags if flag in tables.OPTIM_RULES],
            "the runtime does this by itself wherever it can",
        )
        self.skip([f"optim.{f}" for f in flags if f not in known], "no knob stands for it")

    def quant(self, quant: Quant) -> None:
        mode = tables.MODES[quant.mode]
        if quant.calibration_samples and "samples" not in quant.model_fields_set:
            quant = quant.model_copy(update={"samples": quant.calibration_samples})
        self.pins[QUANTIZE] = mode
        self.settings["quality"] = "close"
        knobs = {knob.name: knob for knob in read_catalog("cpu").knobs}
        unused = [
            field for field, name in tables.QUANT.items() if not knobs[name].active(self.pins)
        ]
        for field, name in tables.QUANT.items():
            if field not in unused and (value := getattr(quant, field)) is not None:
                self.pins[name] = knobs[name].parse(value)
        if "symmetric" not in unused:
            self._symmetry(quant, static=mode.startswith("static"))
        self._operators(quant.op_types_to_quantize or [])
        self._feeds(quant)
        if quant.nodes_to_exclude:
            self.settings["exclude"] = quant.nodes_to_exclude
        if "symmetric" in unused:
            unused += ["weight_symmetric", "activation_symmetric"]
        self.skip(_given(quant, "quant", unused), f"the mode {quant.mode} has no use for it")
        if not self.exporting:
            sources = _given(quant, "quant", _DATA_SOURCES)
            self.skip(sources, "feeds come from --inputs or --dataset")
        self.skip(_given(quant, "quant", ["rtn_symmetric"]), "blocks of weights are symmetric")
        self.skip(
            _given(quant, "quant", ("fp16_keep_io_types", "fp16_op_block_list")),
            "inputs and outputs keep their types, and nodes_to_exclude keeps nodes in float",
        )
        if quant.save_calibration:
            self.skip(["quant.save_calibration"], "calibration_save_path says where to save")

    def _symmetry(self, quant: Quant, *, static: bool) -> None:
        """Each side's own field wins over `symmetric`, as in winml."""
        weights = quant.symmetric if quant.weight_symmetric is None else quant.weight_symmetric
        shared = quant.symmetric if static else weights
        if static and quant.activation_symmetric is not None:
            shared = quant.activation_symmetric
        self.pins[tables.QUANT["symmetric"]] = shared
        signed = not quant.weight_type.startswith("u")
        if weights != (shared or signed) and not (signed and quant.weight_symmetric is None):
            self.pins[tables.WEIGHT_SYMMETRIC] = show(weights)

    def _feeds(self, quant: Quant) -> None:
        if quant.distribution in ("uniform", "normal"):
            self.settings["distribution"] = quant.distribution
        else:
            self.skip(["quant.distribution"], "made-up feeds are uniform or normal")
        if quant.seed is not None:
            self.settings["seed"] = quant.seed
        if quant.calibration_load_path:
            self.settings["load_calibration"] = _path(quant.calibration_load_path)
        if quant.calibration_save_path:
            self.settings["save_calibration"] = _path(quant.calibration_save_path)

    def _operators(self, types: list[str]) -> None:
        """Operators are chosen by family, so a list is met as nearly as the families allow."""
        if not types:
            self.pins[tables.OPERATORS] = "all"
            return
        asked = {name.strip().lower(): name for name in types}
        families = [f for f, own in tables.FAMILIES.items() if any(o.lower() in asked for o in own)]
        if not families:
            raise bad_value(
                "quant.op_types_to_quantize", types, "name MatMul, Gemm or Conv, or give null"
            )
        self.pins[tables.OPERATORS] = "+".join(families)
        self.pins[tables.EMBEDDINGS] = asked.pop(tables.TABLES.lower(), None) is not None
        members = [name for family in families for name in tables.FAMILIES[family]]
        if added := [name for name in members if asked.pop(name.lower(), None) is None]:
            self.notices.append(
                f"quant.op_types_to_quantize also includes {', '.join(added)}: "
                "matrix products are quantized as one family."
            )
        self.skip(
            [f"{name} in quant.op_types_to_quantize" for name in asked.values()],
            "only MatMul, Gemm, Conv and Gather are chosen by type",
        )

    def compile(self, section: Compile) -> None:
        own: Compile | EpConfig
        if section.ep_config and "execution_provider" not in section.model_fields_set:
            own, where, key = section.ep_config, "compile.ep_config", "provider"
            flat = _given(section, "compile", EpConfig.model_fields)
            self.skip(flat, "compile.ep_config is read in its place")
        else:
            own, where, key = section, "compile", "execution_provider"
            self.skip(_given(section, "compile", ["ep_config"]), "winml reads the fields beside it")
        embedded = "embedded" if own.embed_context else "external"
        self.settings["context"] = embedded if own.enable_ep_context else "off"
        if (provider := getattr(own, key)) is None:
            self.skip(_given(own, where, ("device", "provider_options")), "no provider is named")
        else:
            self._provider(own, where, _target(provider, f"{where}.{key}"))
        tools = ["qnn_sdk_root", *(["compiler"] if own.compiler == "qairt" else [])]
        self.skip(_given(own, where, tools), "models are compiled through onnxruntime")
        self.skip(_given(section, "compile", ("ep_device",)), "the provider picks the device")
        if not section.validates:
            self.skip(["compile.validate"], "every candidate is checked")
        if section.verbose:
            self.skip(["compile.verbose"], "the report quotes the provider's log")

    def _provider(self, own: Compile | EpConfig, where: str, target: str) -> None:
        profile = profiles()[target]
        self.settings["ep"] = target
        options, device = dict(own.provider_options), str(own.device)
        # winml notes the device among the options of providers that have no such option.
        if _DEVICE_OPTION not in profile.options and _DEVICE_OPTION in options:
            noted = str(options.pop(_DEVICE_OPTION)).lower()
            device = noted if device == "auto" else device
        files = (*own.provider_option_file_keys, profile.document_option)
        for key, value in options.items():
            if not isinstance(value, Value):
                field = f"{where}.provider_options.{key}"
                raise bad_value(field, value, "it should be a string, a number or a boolean")
            if key in files:
                options[key] = str((self.folder / _path(str(value))).resolve())
        if device not in ("auto", target, *profile.devices):
            self.skip([f"{where}.device"], f"{target} cannot be told to use the {device}")
        replaced = (default for key, default in profile.replaces.items() if key in options)
        cleared = {default: "" for default in replaced if default in profile.defaults}
        backend = str(options.get("backend_type") or options.get("backend_path") or "htp").lower()
        if target == "qnn" and device in ("auto", "npu") and "htp" in backend:
            options = QNN_ON_NPU | options
        if options := profile.devices.get(device, {}) | cleared | options:
            self.settings["ep_option"] = options
        if own.enable_ep_context and not profile.context:
            self.settings["context"] = "off"
            self.skip(
                _given(own, where, ("enable_ep_context", "embed_context")),
                f"{target} writes no compiled context",
            )


def _path(given: str) -> str:
    """winml runs on Windows, whose separator is part of a name elsewhere."""
    return given.replace("\\", "/")


def _target(provider: str, field: str) -> str:
    try:
        return target_name(provider.strip())
    except InputError as error:
        raise InputError(f"'{field}': {error}") from None
