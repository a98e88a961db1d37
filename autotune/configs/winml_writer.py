"""From a champion to a winml build config."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from autotune.configs import winml_knobs as tables
from autotune.configs.exported import Exported, left_over
from autotune.configs.winml_reader import flag_name
from autotune.configs.winml_schema import PROVIDERS, QNN_UNSET
from autotune.settings import word
from autotune.space.knob import Knob
from autotune.space.precision import KEEP_FLOAT, OFF, QUANTIZE
from autotune.space.recipe import FREEZE, Recipe, show
from autotune.spec import Spec, Value
from autotune.targets.plan import Plan
from autotune.targets.profile import profiles, target_name
from autotune.targets.target import Target

NAME = "winml_config.json"


def write_winml(
    original: dict[str, Any], knobs: Mapping[str, Knob], spec: Spec, recipe: Recipe, plan: Plan
) -> Exported:
    """Write the champion over the user's file, whose other fields stay."""
    writer = _Writer(copy.deepcopy(original), knobs, spec, recipe)
    writer.optim()
    writer.quant()
    writer.export()
    writer.compile(plan)
    unexpressed = [*left_over(spec, recipe, writer.expressed), *writer.lost]
    return Exported.portable(NAME, writer.document | {"auto": False}, unexpressed)


class _Writer:
    """The document, the knobs that it holds so far, and what else it cannot hold."""

    def __init__(
        self, document: dict[str, Any], knobs: Mapping[str, Knob], spec: Spec, recipe: Recipe
    ) -> None:
        self.document, self.knobs, self.spec, self.recipe = document, knobs, spec, recipe
        self.expressed: set[str] = set()
        self.lost: list[str] = []

    def export(self) -> None:
        """winml exports only with a task, and calibrates an export only with a model's name."""
        loader, quant = self.document.get("loader") or {}, self.document["quant"] or {}
        self.document["loader"] = loader
        calibrates = tables.MODES.get(quant.get("mode", "")) == tables.MODES["static"]
        if calibrates and loader.get("task"):
            quant["task"] = quant.get("task") or loader["task"]
            quant["model_id"] = quant.get("model_id") or quant.get("model_name")
        complete = loader.get("task") and (not calibrates or quant["model_id"])
        if (complete or loader.get("module_path")) and self.document.get("export", {}) is not None:
            self._shapes()
        else:
            self.document["export"] = None  # A build that starts from an ONNX file.

    def _shapes(self) -> None:
        """A size in `export` fixes an axis, so they are written only if the champion fixes all."""
        shapes = self.recipe.transforms.get(FREEZE, {})
        if not shapes or any(None in shape for shape in shapes.values()):
            return
        export = self.document["export"] = self.document.get("export") or {}
        tensors = {tensor.get("name"): tensor for tensor in export.get("input_tensors") or ()}
        for name, shape in shapes.items():
            tensors.setdefault(name, {"name": name})["shape"] = shape
        export["input_tensors"] = list(tensors.values())
        export.pop("dynamic_axes", None)
        if self.spec.batch_size:
            export["batch_size"] = self.spec.batch_size
        self.expressed.add(FREEZE)

    def optim(self) -> None:
        flags = {flag_name(key): on for key, on in (self.document.get("optim") or {}).items()}
        for flag, names in tables.OPTIM.items():
            changed = {n: self.recipe.knobs[n] for n in names if n in self.recipe.knobs}
            if changed:
                flags[flag] = any(changed.values())
                self.expressed |= {name for name, on in changed.items() if on == flags[flag]}
        self.document["optim"] = flags

    def quant(self) -> None:
        mode = self.recipe.knobs.get(QUANTIZE, OFF)
        quant = self.document.get("quant") or {}
        self.document["quant"] = None if mode == OFF else quant
        if mode == OFF:
            return
        if mode in tables.MODES.values():
            self.expressed.add(QUANTIZE)
        for field in ("mode", "calibration_method", "weight_type", "activation_type"):
            quant |= {field: word(quant[field])} if field in quant else {}
        if tables.MODES.get(quant.get("mode", "")) != mode:
            quant["mode"] = next((m for m, own in tables.MODES.items() if own == mode), "qdq")
        values = {
            name: self.recipe.knobs.get(name, knob.default)
            for name, knob in self.knobs.items()
            if knob.transform == QUANTIZE and knob.active({QUANTIZE: mode})
        }
        self._scheme(quant, values)
        quant["op_types_to_quantize"] = self._operators(values)
        quant["nodes_to_exclude"] = sorted({*self.recipe.float_nodes, *self.spec.exclude}) or None
        self.expressed.add(KEEP_FLOAT)
        quant["distribution"] = self.spec.distribution
        if self.spec.seed or quant.get("seed") is not None:
            quant["seed"] = self.spec.seed

    def _scheme(self, quant: dict[str, Any], values: Mapping[str, Value]) -> None:
        for field, name in tables.QUANT.items():
            if name not in values:
                continue
            self.expressed.add(name)
            if field != "reduce_range":
                quant[field] = values[name]
            elif values[name] != "pairs":
                quant[field] = values[name] == "true"
            elif values[tables.QUANT["weight_type"]] == "int8":
                self.lost.append(f"the knob {name}=pairs")
        if (symmetric := values.get(tables.QUANT["symmetric"])) is not None:
            signed = not str(quant["weight_type"]).startswith("u")
            own = values[tables.WEIGHT_SYMMETRIC]
            quant["weight_symmetric"] = symmetric or signed if own == "auto" else own == "true"
            quant["activation_symmetric"] = symmetric
            self.expressed.add(tables.WEIGHT_SYMMETRIC)
        quant.pop("calibration_samples", None)
        for name in sorted(tables.PLAIN.keys() & values.keys()):
            self.expressed.add(name)
            if values[name] != tables.PLAIN[name]:
                self.lost.append(f"the knob {name}={show(values[name])}")

    def _operators(self, values: Mapping[str, Value]) -> list[str] | None:
        self.expressed |= {tables.OPERATORS, tables.EMBEDDINGS}
        if values[tables.OPERATORS] == "all":
            return None
        families = str(values[tables.OPERATORS]).split("+")
        types = [name for family in families for name in tables.FAMILIES[family]]
        return [*types, tables.TABLES] if values[tables.EMBEDDINGS] else types

    def compile(self, plan: Plan) -> None:
        target = target_name(self.spec.ep)
        profile, section = profiles()[target], self.document.get("compile") or {}
        self.lost += [f"the file of the provider option {option}" for option in plan.documents]
        if target not in PROVIDERS:
            self.document["compile"] = None
            self.lost.append(f"the provider {target}, with its options")
            return
        if target == "cpu" and not (section or plan.provider_options):
            self.document |= {"compile": None} if "compile" in self.document else {}
            return
        # winml's code reads only the flat form.
        nested = section.pop("ep_config", None) or {}
        own = section if "execution_provider" in section else section | nested
        own.pop("provider", None)
        own.pop("ep_device", None)  # It would win over the provider and the device.
        chosen = Target.of(self.spec).device
        options = {
            k: v for k, v in plan.provider_options.items() if k not in profile.replaces.values()
        }
        own["execution_provider"] = PROVIDERS[target]
        own["device"] = chosen or "auto"
        own["provider_options"] = (
            QNN_UNSET if target == "qnn" and chosen == "npu" else {}
        ) | options
        own["enable_ep_context"] = profile.context and self.spec.context != "off"
        own["embed_context"] = profile.context and self.spec.context == "embedded"
        self.document["compile"] = own
        self.expressed |= {name for name, knob in self.knobs.items() if knob.provider_option}
