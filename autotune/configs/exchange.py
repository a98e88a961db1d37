"""`--config`: a winml build config or a vitisai_config.json, in and out. See docs/configs.md."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from autotune.configs import vitisai
from autotune.configs.exported import Exported, left_over
from autotune.configs.fields import refuse_misspelt
from autotune.configs.json_file import read_json
from autotune.configs.winml_reader import read_winml
from autotune.configs.winml_schema import Build
from autotune.configs.winml_writer import write_winml
from autotune.errors import InputError
from autotune.space.catalog import read_catalog
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.spec import Imported, Spec
from autotune.targets.document import lookup
from autotune.targets.plan import Plan
from autotune.targets.profile import profiles, target_name
from autotune.targets.target import Target


def read_config(path: Path, *, exporting: bool = False) -> Imported:
    """Read a file of either format, for an ONNX model or for one that autotune is `exporting`."""
    document = read_json(path)
    try:
        if _is_winml(document):
            return read_winml(document, path.absolute().parent, exporting=exporting)
        return vitisai.read_vitisai(document, path.absolute().parent)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _is_winml(document: dict[str, Any]) -> bool:
    winml = [key for key in document if key in Build.model_fields]
    amd = [key for key in document if key in vitisai.KEYS]
    if winml and amd:
        raise InputError(
            f"'{winml[0]}' belongs to a winml build config and '{amd[0]}' to a {vitisai.NAME}. "
            "Give one of the two."
        )
    if not (winml or amd):
        refuse_misspelt(document, [*Build.model_fields, *vitisai.KEYS], "", likeness=0.7)
        raise InputError(
            "this is neither a winml build config (with export, optim, quant or compile) nor a "
            f"{vitisai.NAME} (with passes)."
        )
    return bool(winml)


def check_document(target: Target) -> None:
    """Refuse a target whose provider's file lacks something that has no default."""
    profile = target.profile
    if profile.document_option not in target.plan().documents:
        return
    for path, how in profile.requires.items():
        if not lookup(dict(target.document or profile.document), path):
            raise InputError(f"The {target.name} provider needs '{path}'. {how}")


def write_config(spec: Spec, recipe: Recipe, plan: Plan) -> Exported | None:
    """Put a champion into the format of the study's config, or of its provider's own file."""
    target = target_name(spec.ep)
    if spec.config and spec.config.format == "winml":
        return write_winml(spec.config.document, _knobs(target, spec), spec, recipe, plan)
    option = profiles()[target].document_option
    # A file named with --ep-option goes to the provider unread, and may be on another machine.
    if option not in plan.documents:
        return None
    expressed = [name for name, knob in _knobs(target, spec).items() if knob.document]
    unexpressed = left_over(spec, recipe, expressed)
    unexpressed += [f"the provider option {key}" for key in plan.provider_options]
    return Exported.portable(vitisai.NAME, plan.documents[option], unexpressed)


def _knobs(target: str, spec: Spec) -> dict[str, Knob]:
    """A resumed study keeps its space even if a catalog of the user's has gone since."""
    files = [item for item in spec.space if Path(item).is_file()]
    return {knob.name: knob for knob in read_catalog(target, files).knobs}
