"""The sampler that `--sampler` names: one of Optuna's, or a plugin's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState

from autotune.errors import InputError, unknown_name
from autotune.plugins import Sampler
from autotune.plugins.discovery import OPTUNA_SAMPLERS, parts


def make_sampler(name: str, seed: int = 0) -> optuna.samplers.BaseSampler:
    """Create a sampler by its name."""
    factories = {key: getattr(optuna.samplers, kind) for key, kind in OPTUNA_SAMPLERS.items()}
    factories |= {key: part.factory for key, (part, _) in parts(Sampler).items()}
    if name not in factories:
        raise unknown_name("sampler", name, factories)
    with _blamed(name):
        sampler = factories[name](seed=seed % 2**32)
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise InputError(f"its factory gave a {type(sampler).__name__}, not a BaseSampler")
    return sampler


def _blamed(name: str) -> AbstractContextManager[None]:
    found = parts(Sampler).get(name)
    return found[1].blamed(f"its sampler {name}") if found else nullcontext()


class _Study(optuna.Study):
    """A sampler that has no more to try calls `stop`, which Optuna allows only in `optimize`."""

    stopped = False

    def stop(self) -> None:
        self.stopped = True


class ChosenSampler:
    """Asks a sampler for values and tells it the results, in a study of its own in memory."""

    def __init__(
        self, name: str, seed: int, distributions: Mapping[str, BaseDistribution], objectives: int
    ) -> None:
        self.name = name
        self._distributions = dict(distributions)
        storage = optuna.storages.InMemoryStorage()
        optuna.create_study(storage=storage, study_name=name, directions=["maximize"] * objectives)
        self.study = _Study(name, storage, make_sampler(name, seed))
        self._asked: optuna.Trial | None = None

    def ask(self) -> dict[str, Any] | None:
        """Draw a value for every knob. A draw that got no answer counts as failed."""
        self._finish(TrialState.FAIL, None)
        if self.study.stopped:
            return None
        with _blamed(self.name):
            self._asked = self.study.ask(self._distributions)
        return self._asked.params

    def tell(self, gains: Sequence[float]) -> None:
        """Answer the last draw; with no gains, its recipe was rejected or failed."""
        self._finish(TrialState.COMPLETE if gains else TrialState.PRUNED, gains or None)

    def _finish(self, state: TrialState, gains: Sequence[float] | None) -> None:
        asked, self._asked = self._asked, None
        if asked:
            with _blamed(self.name):
                self.study.tell(asked, gains, state)
