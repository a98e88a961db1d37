"""The sampler that `--sampler` names: one of Optuna's, or a plugin's."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import optuna

from autotune.errors import InputError, unknown_name
from autotune.plugins import Sampler
from autotune.plugins.discovery import OPTUNA_SAMPLERS, parts

SamplerChoice = str | optuna.samplers.BaseSampler


def make_sampler(name: str, seed: int = 0) -> optuna.samplers.BaseSampler:
    """Create a sampler by its name."""
    factories = {key: getattr(optuna.samplers, kind) for key, kind in OPTUNA_SAMPLERS.items()}
    factories |= {key: part.factory for key, (part, _) in parts(Sampler).items()}
    if name not in factories:
        raise unknown_name("sampler", name, factories)
    with blamed(name):
        sampler = factories[name](seed=seed % 2**32)
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise InputError(f"its factory gave a {type(sampler).__name__}, not a BaseSampler")
    return sampler


def chosen_sampler(choice: SamplerChoice, seed: int) -> tuple[str, optuna.samplers.BaseSampler]:
    """Give the name under which its trials are shown, and the sampler."""
    if isinstance(choice, str):
        return choice, make_sampler(choice, seed)
    return type(choice).__name__, choice


def blamed(name: str) -> AbstractContextManager[None]:
    """Name the plugin in the errors of its sampler."""
    found = parts(Sampler).get(name)
    return found[1].blamed(f"its sampler {name}") if found else nullcontext()
