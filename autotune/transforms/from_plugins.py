"""The rewrites and kernels of plugins, imported on first use and named in every failure."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from autotune import plugins
from autotune.errors import InputError
from autotune.model.case import Case
from autotune.plugins.discovery import Package, describe, parts
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.normalize import normalize
from autotune.transforms.kernels.cases import case_model


class PluginFailure(Exception):
    """A plugin's code failed on this model. That costs its own knobs, not the study."""


class _PluginCode:
    def __init__(self, part: plugins.Rewrite | plugins.Kernel, package: Package) -> None:
        self._part = part
        self._package = package
        self._label = f"{type(part).__name__.lower()} {part.name}"

    @cached_property
    def code(self) -> Any:
        """The plugin's own function or module."""
        with self._package.blamed(f"loading its {self._label} from {self._part.code}"):
            code = pkgutil.resolve_name(self._part.code)
            self._check(code)
        return code

    def _check(self, code: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def _running(self) -> Iterator[Any]:
        code = self.code
        try:
            yield code
        except Exception as error:
            raise PluginFailure(
                f"the {self._label} of the plugin {self._package} raised {describe(error)}"
            ) from error


class PluginRewrite(_PluginCode):
    """A `Transform` that calls a plugin's function."""

    def __call__(self, model: ir.Model, settings: Settings, /) -> Outcome:
        with self._running() as rewrite:
            if not isinstance(outcome := rewrite(model, settings), Outcome):
                raise TypeError(f"it returned a {type(outcome).__name__}, not an Outcome")
        # A setting with no sites is never searched, so unless told apart, each acts on them all.
        counts = outcome.by_setting or dict.fromkeys(settings, len(outcome.sites))
        return replace(outcome, by_setting=counts)

    def _check(self, code: Any) -> None:
        if not callable(code):
            raise InputError("it is not a function")


class PluginKernel(_PluginCode):
    """A `Kernel` that calls a plugin's functions."""

    def decline(self, case: Case, /) -> str:
        """Also decline a case that it fails on: all kernels are surveyed in one job."""
        try:
            with self._running() as kernel:
                if reason := kernel.decline(case):
                    return str(reason)
                self.size(case)
                return "" if self.variants(case) else "it offers no variant"
        except PluginFailure as failure:
            return str(failure)

    def size(self, case: Case, /) -> int:
        return int(self.code.size(case))

    def variants(self, case: Case, /) -> Sequence[str]:
        return tuple(map(str, self.code.variants(case)))

    def ladder(self) -> Sequence[Case]:
        return tuple(self.code.ladder())

    def replace(self, node: ir.Node, variant: str, /) -> None:
        with self._running() as kernel:
            kernel.replace(node, variant)

    def _check(self, code: Any) -> None:
        """Try its own ladder: kernel calibration would take a failure for a slow kernel."""
        ladder = code.ladder()
        if not ladder or any(code.decline(c) or not code.variants(c) for c in ladder):
            raise InputError("its ladder needs cases, which it accepts and has variants for")
        smallest = min(ladder, key=code.size)
        normalize(model := case_model(smallest))
        code.replace(model.graph[0], code.variants(smallest)[0])


REWRITES = {name: PluginRewrite(*found) for name, found in parts(plugins.Rewrite).items()}
KERNELS = {name: PluginKernel(*found) for name, found in parts(plugins.Kernel).items()}


def load_all() -> list[object]:
    """Import the code of every plugin, so that a broken one is refused before a search."""
    return [each.code for each in (*REWRITES.values(), *KERNELS.values())]
