"""Whether a target really runs in a worker's runtime, which would fall back to the CPU silently."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from autotune.errors import InputError, unknown_name
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.measure.replies import Runtime
from autotune.targets.profile import PLUGIN
from autotune.targets.readback import error_lines, plain_error
from autotune.targets.target import Target

_MISSING_LIBRARY = re.compile(r'(\S+): cannot open shared object file|depends on "(.+?)" which is')


def checked(target: Target, worker: WorkerClient) -> tuple[Target, Runtime]:
    """Describe a worker's runtime, and refuse one that lacks the provider or one of its options."""
    runtime = _describe(target, worker)
    target = target.found(runtime)
    profile = target.profile
    where = f"under the runner `{target.runner}`" if target.runner else "here"
    if target.library and runtime.library_provider != profile.provider:
        held = runtime.library_provider
        raise InputError(
            f"{target.library} holds {held}, not {profile.provider}. Leave --ep out."
            if held
            else f"{target.library} loads, and finds no device for its provider {where}."
        )
    if profile.provider not in runtime.providers:
        why = runtime.problems.get(profile.plugin, "")
        if profile.plugin in runtime.plugins:
            why = "its plugin is installed, and finds no device"
        raise InputError(
            f"onnxruntime {runtime.version} {where} has no {profile.provider}"
            f"{f' ({why})' if why else ''}. {runtime.conflict or f'To get it: {profile.install}.'}"
        )
    if problem := start_problem(target, worker):
        raise InputError(f"{profile.provider} is installed {where}, and does not start: {problem}")
    if unknown := target.unknown_options:
        confirmed = worker.known_options(target.plan().data(), profile.library_stem, unknown)
        for option in sorted(set(unknown) - confirmed):
            if not profile.options:
                raise InputError(f"{profile.provider} has no option '{option}'.")
            raise unknown_name(f"option of the {target.name} provider", option, profile.options)
    return target, replace(runtime, accelerators=()) if target.emulated else runtime


def start_problem(target: Target, worker: WorkerClient) -> str:
    """Say why a provider that the runtime lists does not start, and what to do; or return ""."""
    if not target.profile.may_not_start or target.as_plugin:
        return ""
    seen = len(worker.log())
    try:
        # The user's options may speak of their own model.
        worker.try_provider(Target(target.name, {}, None).plan().data())
    except ChildError as error:
        log = worker.log()[seen:]
        lines = (plain_error(str(error)), *error_lines(log))
        missing = dict.fromkeys(a or b for a, b in _MISSING_LIBRARY.findall(f"{error}\n{log}"))
        cause = f"it cannot load {', '.join(missing)}" if missing else lines[-1]
        return " ".join([f"{cause}.", *target.profile.advise([str(error), log])[:1]])
    return ""


def notices(target: Target, runtime: Runtime) -> Iterator[str]:
    """Say what the user should know of a target that `checked` has passed."""
    if runtime.conflict:
        yield runtime.conflict
    if target.threads == 1 and target.profile.one_thread_notice:
        yield target.profile.one_thread_notice
    for option in target.unknown_options:
        yield (
            f"autotune does not know the option '{option}'. The provider's library has that name, "
            "so it is passed on."
        )
    for option, instead in target.profile.ignored_options.items():
        if option in target.provider_options:
            yield f"The provider ignores the option '{option}'. {instead}"


def _describe(target: Target, worker: WorkerClient) -> Runtime:
    profile, library = target.profile, target.library
    plugins = [profile.plugin] if profile.plugin and not library else []
    # Some providers take the name that their library is registered under.
    name = Path(library).stem if target.name == PLUGIN else profile.provider
    devices = target.offloads and target.device != "cpu"
    try:
        given = (name, library) if library else ()
        return worker.describe(plugins, profile.emulator_environment, given, devices=devices)
    except ChildError as error:
        if not library:
            raise
        raise InputError(
            f"The runtime cannot register {library} as a provider: {plain_error(str(error))}."
        ) from None
