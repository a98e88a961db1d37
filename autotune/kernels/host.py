"""The processes of the kernel commands, which have no study folder to work in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from autotune.builder.processes import Processes, open_processes
from autotune.errors import InputError
from autotune.kernels.cache import Host
from autotune.spec import positive
from autotune.targets.target import Target


@contextmanager
def kernel_processes(ep: str, threads: int | None) -> Iterator[tuple[Processes, Host]]:
    """Yield the processes for a target, and the host that its worker process reports."""
    count = None if threads is None else positive("threads", threads)
    target = Target.named(ep.lower(), {}, count)
    with open_processes(target) as processes:
        if processes.target.emulated:
            raise InputError(
                f"Here {ep} runs on {processes.target.emulator}, whose times mean nothing."
            )
        yield processes, Host.here(target, processes.runtime)


def host_of(ep: str, threads: int | None) -> Host:
    """Describe this machine as the cache keys it."""
    with kernel_processes(ep, threads) as (_, host):
        return host
