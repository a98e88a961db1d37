"""Every target, and what this Python or a runner's has of it."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from autotune.disk import scratch_folder
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock
from autotune.measure.replies import Runtime
from autotune.spec import anchored
from autotune.targets.availability import start_problem
from autotune.targets.profile import PLUGIN, profiles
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
    accelerators: tuple[str, ...] = ()
    conflict: str = ""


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
        runtime = worker.describe(plugins, environment, devices=True)
    found = [_status(name, runtime, runner) for name in profiles() if name != PLUGIN]
    return Targets(
        runtime=runtime.version,
        processor=runtime.processor,
        targets=tuple(sorted(found, key=lambda target: not target.installed)),
        accelerators=runtime.accelerators,
        conflict=runtime.conflict,
    )


def _status(name: str, runtime: Runtime, runner: str | None) -> TargetStatus:
    target = Target.named(name, {}, None).found(runtime)
    profile = target.profile
    listed, problem = (
        profile.provider in runtime.providers,
        runtime.problems.get(profile.plugin, ""),
    )
    if listed and profile.may_not_start:
        # A process of its own, since a provider that fails to load can take it down.
        with scratch_folder() as folder, WorkerClient(folder, Clock(), _LIMIT, runner) as worker:
            if problem := start_problem(target, worker):
                listed, problem = False, f"installed, and does not start: {problem}"
    elif not listed and profile.plugin in runtime.plugins:
        problem = "its plugin is installed, and finds no device"
    return TargetStatus(
        name=name,
        provider=profile.provider,
        about=profile.about,
        installed=listed,
        devices=tuple(str(d) for d in runtime.devices if d.provider == profile.provider),
        emulator=target.emulator if listed else "",
        problem=problem,
        install=profile.install,
        tested=profile.tested,
    )
