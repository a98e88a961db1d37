"""The inputs of an IOBinding, which has no way to read one back."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_INPUTS, _OUTPUTS = "_autotune_inputs", "_autotune_outputs"


@dataclass(frozen=True)
class _Buffer:
    """A tensor that is bound by its address, with the arguments of `bind_input`."""

    device_type: str = "cpu"
    device_id: int = 0
    element_type: Any = None
    shape: Any = None
    buffer_ptr: int | None = None
    overwritten: bool = False

    def numpy(self) -> Any:
        if self.overwritten:
            raise ValueError("an output is bound to the memory of an input")
        if self.device_type != "cpu":
            raise ValueError(f"an input is bound by its address in {self.device_type} memory")
        size = math.prod(self.shape) * np.dtype(self.element_type).itemsize
        data = ctypes.string_at(self.buffer_ptr or 0, size)
        return np.frombuffer(data, self.element_type).reshape(self.shape)


def watch_bindings(binding: Any) -> None:
    """Keep what is bound from now on with its binding."""

    def note(method: str, place: str, value: Callable[..., Any]) -> None:
        own = getattr(binding, method)

        @functools.wraps(own)
        def bind(self: Any, name: str, *args: Any, **kwargs: Any) -> None:
            own(self, name, *args, **kwargs)
            vars(self).setdefault(place, {})[name] = value(*args, **kwargs)

        setattr(binding, method, bind)

    def itself(*args: Any, **kwargs: Any) -> Any:
        return next(iter((*args, *kwargs.values())))

    def buffer(*args: Any, **kwargs: Any) -> _Buffer:
        given = _Buffer(*args, **kwargs)
        return replace(given, shape=tuple(map(int, () if given.shape is None else given.shape)))

    note("bind_cpu_input", _INPUTS, itself)
    note("bind_ortvalue_input", _INPUTS, itself)
    note("bind_input", _INPUTS, buffer)
    note("bind_ortvalue_output", _OUTPUTS, itself)
    note("bind_output", _OUTPUTS, buffer)


def bound_inputs(binding: Any) -> dict[str, Any]:
    """Give the inputs after a run. One that the run wrote into refuses to be read."""
    written = {_address(value) for value in getattr(binding, _OUTPUTS, {}).values()} - {None, 0}
    return {
        name: _Buffer(shape=(), overwritten=True) if written and _address(x) in written else x
        for name, x in getattr(binding, _INPUTS, {}).items()
    }


def _address(value: Any) -> int | None:
    if isinstance(value, _Buffer):
        return value.buffer_ptr
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if value.is_tensor() else None
