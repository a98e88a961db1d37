"""What plugins mean for a space: the knobs that they owe, their failures, and who took part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autotune.errors import InputError
from autotune.plugins import Kernel, Rewrite
from autotune.plugins.discovery import Installed, installed, parts
from autotune.plugins.versions import plugin_versions
from autotune.space.evidence import Finding
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.targets.profile import target_name


def check_knobs(plugin: Installed, knobs: Sequence[Knob]) -> None:
    """Refuse a catalog with which a rewrite could not be searched, or a kernel calibrated."""
    given = {(k.transform, k.kernel, k.parameter, k.type) for k in knobs}
    for part in plugin.parts:
        name = part.name
        if isinstance(part, Rewrite) and not any(knob.transform == name for knob in knobs):
            raise InputError(f'no knob has transform = "{name}"')
        for parameter, kind in (("", "bool"), ("variant", "choice"), ("min_size", "int")):
            if isinstance(part, Kernel) and (None, name, parameter, kind) not in given:
                field = f' and parameter = "{parameter}"' if parameter else ""
                raise InputError(f'no {kind} knob has kernel = "{name}"{field}')


def assumptions() -> dict[str, str]:
    """Give the caveat of each rewrite and kernel that states one."""
    found = (part for plugin in installed() for part in plugin.parts)
    return {p.name: p.assumes for p in found if isinstance(p, Rewrite | Kernel) and p.assumes}


def plugin_failures(findings: Mapping[str, Finding]) -> list[str]:
    """Say which knobs are left out because their plugin failed, as its author has to know."""
    return [
        f"{name} is not searched: {findings[name].text}."
        for name, (_, package) in (*parts(Rewrite).items(), *parts(Kernel).items())
        if name in findings and str(package) in findings[name].text
    ]


def study_plugins(spec: Spec, knobs: Sequence[Knob] = ()) -> dict[str, str]:
    """Give the plugins that a study's settings name, and those behind some knobs."""
    return plugin_versions(
        target=[target_name(spec.ep)],
        objective=spec.objective,
        sampler=[spec.sampler],
        knob=[knob.name for knob in knobs],
        transform=[knob.transform or knob.kernel for knob in knobs],
    )


def recipe_plugins(recipe: Recipe) -> dict[str, str]:
    """Give the plugins that it takes to build a recipe."""
    kernels = [site.kernel for site in recipe.sites.values()]
    return plugin_versions(transform=[*recipe.transforms, *kernels])


def replay_plugins(spec: Spec, recipe: Recipe) -> dict[str, str]:
    """Give the plugins that it takes to build a champion and to measure it."""
    measuring = plugin_versions(target=[target_name(spec.ep)], objective=spec.objective)
    return measuring | recipe_plugins(recipe)
