"""Whether the machine has a core to spare."""

from __future__ import annotations

import psutil

# The share of a core that has to have been idle.
_IDLE_CORE = 0.5
# Each sample counts this much, so that one long build does not stop the next.
_WEIGHT = 0.25


class Load:
    """The moving average of the busy CPUs. `cores` are those that this process may use."""

    def __init__(self, cores: float) -> None:
        self._cores = self._busy = cores

    def sample(self) -> None:
        """Take in the whole machine's load since the last sample."""
        self._busy += _WEIGHT * (sum(psutil.cpu_percent(percpu=True)) / 100 - self._busy)

    @property
    def has_idle_core(self) -> bool:
        """Whether other work could run beside one thread that is being timed."""
        return self._cores - max(self._busy, 1) >= _IDLE_CORE
