"""`autotune targets`: every target, and what this Python or a runner's has of it."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from autotune.disk import scratch_folder
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock
from autotune.measure.replies import Runtime
from autotune.spec import anchored
from autotune.targets.profile import profiles
from autotune.targets.target import Target

_LIMIT = 120.0


class TargetStatus(BaseModel):
    """One target. `tested` is the most that autotune's own tests have run it on."""

    name: str
    provider: str
    about: str
    installed: bool
    devices: tuple[str, ...]
    emulator: str
    problem: str
    install: str
    tested: Literal["hardware", "emulator", "never"]


class Targets(BaseModel):
    """The targets of one runtime."""

    version: Literal[1] = 1
    runtime: str
    processor: str
    targets: tuple[TargetStatus, ...]


def list_targets(runner: str | None = None) -> Targets:
    """Ask a worker which providers it can load."""
    known = profiles().values()
    plugins = [profile.plugin for profile in known if profile.plugin]
    environment = {k: v for profile in known for k, v in profile.emulator_environment.items()}
    runner = anchored({"runner": runner}, Path.cwd())["runner"]
    with (
        scratch_folder() as folder,
        WorkerClient(folder, Clock(), _LIMIT, runner) as worker,
    ):
        runtime = worker.describe(plugins, environment)
    found = sorted((_status(name, runtime) for name in profiles()), key=lambda t: not t.installed)
    return Targets(runtime=runtime.version, processor=runtime.processor, targets=tuple(found))


def _status(name: str, runtime: Runtime) -> TargetStatus:
    target = Target.named(name, {}, None)
    profile = target.profile
    installed = profile.provider in runtime.providers
    return TargetStatus(
        name=name,
        provider=profile.provider,
        about=profile.about,
        installed=installed,
        devices=tuple(str(d) for d in runtime.devices if d.provider == profile.provider),
        emulator=target.found(runtime).emulator if installed else "",
        problem=runtime.problems.get(profile.plugin, ""),
        install=profile.install,
        tested=profile.tested,
    )
