"""The folders in which a provider keeps what it compiled, from one session to the next."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.targets.observation import OBSERVING, writes_context
from autotune.targets.target import Target


@dataclass(frozen=True)
class ProviderCaches:
    """Chooses them for a target. `setup` names the versions and devices that compile."""

    target: Target
    setup: str

    def __call__(
        self, model: str, plan: Mapping[str, Any]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Give the options that enable the caches, and each folder's option with its key."""
        profile, given = self.target.profile, plan["provider_options"]
        cache = profile.cache
        theirs = given.keys() & {*cache.own, *cache.shared, *cache.options}
        if theirs or plan["provider"] != profile.provider or writes_context(plan, profile):
            return {}, {}
        acting = {k: v for k, v in (plan["options"] | plan["config"]).items() if k not in OBSERVING}
        folders = {option: self._key(option) for option in cache.shared}
        own = [model, given, acting, plan["documents"]]
        folders |= {option: self._key(option, own) for option in cache.own}
        return {key: self.target.option_text(v) for key, v in cache.options.items()}, folders

    def _key(self, *parts: object) -> str:
        text = json.dumps([self.target.name, self.setup, parts], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]
