"""What a worker reports, as typed records."""

from __future__ import annotations

from dataclasses import dataclass

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Device:
    """A CPU, GPU or NPU that a provider offers."""

    provider: str
    kind: str
    vendor: str

    def __str__(self) -> str:
        return f"{self.vendor} {self.kind}".strip()


@dataclass(frozen=True)
class Runtime:
    """The onnxruntime that a worker imported, and the machine that it is on.

    `plugins` has the version of each plugin package that loaded, and `problems` the error of
    each that is installed and did not. `accelerators` are the machine's GPUs and NPUs with their
    drivers, and `conflict` says how to repair an environment that has two runtimes.
    `library_provider` is the provider that the library of `--ep-library` turned out to hold.
    """

    version: str
    providers: tuple[str, ...]
    options: tuple[str, ...]
    devices: tuple[Device, ...]
    plugins: dict[str, str]
    problems: dict[str, str]
    machine: str
    processor: str
    cores: int
    cpus: int = 1
    allowed_cpus: float = 1
    system: str = ""
    features: tuple[str, ...] = ()
    accelerators: tuple[str, ...] = ()
    conflict: str = ""
    library_provider: str = ""
    library_sha256: str = ""

    @property
    def accelerator_text(self) -> str:
        """The accelerators in brackets, to follow another text."""
        return f" [{'; '.join(self.accelerators)}]" if self.accelerators else ""

    def cpu_notice(self, threads: int | None) -> str:
        """Warn if a session with these threads, or the default ones, has too few CPUs here."""
        if self.allowed_cpus >= self.cpus:
            return ""
        text = f"Only {self.allowed_cpus:.3g} of this machine's {self.cpus} CPUs may be used here"
        if (count := threads or self.cores) <= self.allowed_cpus:
            return f"{text}."
        return (
            f"{text}, and the baseline runs {count} threads. A gain may come from that alone, and "
            f"holds only under this limit; --threads {max(1, int(self.allowed_cpus))} avoids it."
        )


@dataclass(frozen=True)
class NodeRun:
    """One node's execution, as the runtime's profiler saw it."""

    name: str
    op_type: str
    provider: str
    seconds: float
    inputs: Shapes
    outputs: Shapes


@dataclass(frozen=True)
class ProfiledRun:
    """One run under the profiler."""

    seconds: float
    nodes: tuple[NodeRun, ...]


# A provider, and the name and operator of each node that it took in one piece.
Group = tuple[str, tuple[tuple[str, str], ...]]
