"""How a program opens a session: its model, its provider and its options."""

from __future__ import annotations

import functools
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

CPU = "CPUExecutionProvider"
# It is in most installations, and takes no node of an ordinary model.
_AZURE = "AzureExecutionProvider"
_OPTIONS = (
    *("graph_optimization_level", "execution_mode", "execution_order"),
    *("intra_op_num_threads", "inter_op_num_threads", "use_deterministic_compute"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse"),
)
# With these, a session computes something that its model's file alone does not say.
_OVERRIDES = (
    *("add_initializer", "add_external_initializers", "add_provider_for_devices"),
    *("add_external_initializers_from_files_in_memory", "add_provider"),
    *("add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation"),
)
_CONFIG, _LIBRARY = "add_session_config_entry", "register_custom_ops_library"
# SessionOptions cannot list what was added to it, so each call is noted here.
_calls: weakref.WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...]]]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_options(runtime: ModuleType) -> None:
    """Begin to note what is added to every SessionOptions."""

    def noting(name: str, method: Any) -> Any:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(self, *args, **kwargs)
            kept = (*args, *kwargs.values()) if name in (_CONFIG, _LIBRARY) else ()
            _calls.setdefault(self, []).append((name, kept))
            return result

        return call

    for name in (_CONFIG, _LIBRARY, *_OVERRIDES):
        if method := getattr(runtime.SessionOptions, name, None):
            setattr(runtime.SessionOptions, name, noting(name, method))


@dataclass(frozen=True)
class SessionArguments:
    """The arguments of an InferenceSession."""

    model: Path | bytes | None
    options: Any
    providers: list[tuple[str, dict[str, Any]]]
    disabled_optimizers: list[str]

    @classmethod
    def of(
        cls,
        path_or_bytes: Any = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **rest: Any,
    ) -> SessionArguments:
        """Take the arguments as InferenceSession does."""
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        path = (
            Path(path_or_bytes).absolute() if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        apart = dict(enumerate(provider_options or ()))
        pairs = [
            (each, apart.get(index) or {}) if isinstance(each, str) else (each[0], each[1])
            for index, each in enumerate(providers or ())
        ]
        return cls(
            path or model, sess_options, pairs, sorted(rest.get("disabled_optimizers") or ())
        )

    @property
    def override(self) -> str:
        """The method that made the session differ from its model's file, if any did."""
        return next((name for name, _ in self._added if name in _OVERRIDES), "")

    @property
    def writes_files(self) -> bool:
        """Whether the program expects files of this session, which a champion's would not be."""
        own = self.options
        return bool(own and (own.optimized_model_filepath or own.enable_profiling))

    @property
    def threads(self) -> int:
        """The threads that the program asks for, or 0."""
        return int(self.options.intra_op_num_threads) if self.options else 0

    def provider(self, available: list[str]) -> str:
        """Name the first of its providers that is available."""
        return next((n for n, _ in self.providers if n in available and n != _AZURE), CPU)

    def settings(self, available: list[str]) -> dict[str, Any]:
        """Give what `--session` reads."""
        provider = self.provider(available)
        values = {n: getattr(self.options, n) for n in _OPTIONS if hasattr(self.options, n)}
        config = {args[0]: args[1] for name, args in self._added if name == _CONFIG}
        if self.disabled_optimizers:
            config["optimization.disable_specified_optimizers"] = ";".join(self.disabled_optimizers)
        # The CPU provider ignores its options.
        given = {} if provider == CPU else dict(self.providers)[provider]
        return {
            "provider": provider,
            "provider_options": {key: str(value) for key, value in given.items()},
            "options": {name: getattr(value, "name", value) for name, value in values.items()},
            "config": config,
            "libraries": [
                str(Path(args[0]).absolute()) for n, args in self._added if n == _LIBRARY
            ],
        }

    @property
    def _added(self) -> list[tuple[str, tuple[Any, ...]]]:
        return _calls.get(self.options, []) if self.options else []
