"""A target turns settings into a session plan for one execution provider."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import InputError, unknown_name
from autotune.measure.replies import Runtime
from autotune.model.facts import ModelFile
from autotune.spec import OwnSession, Spec, Value
from autotune.targets.document import assign
from autotune.targets.plan import Plan, Setting
from autotune.targets.profile import Profile, profiles, target_name

CPU = "CPUExecutionProvider"
UNOPTIMIZED = Setting("option", "graph_optimization_level", "ORT_DISABLE_ALL")
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"


@dataclass(frozen=True)
class Target:
    """A provider, with what the user fixed for the baseline and every candidate alike.

    `runner` is the command that starts its worker processes' Python, unless that is this one.
    `emulated` is known once a worker process has listed the devices: see `found`.
    `libraries` hold the model's custom operators. Every plan starts from the user's own `session`.
    """

    name: str
    provider_options: Mapping[str, Value]
    threads: int | None
    document: Mapping[str, Any] = field(default_factory=dict)
    runner: str | None = None
    emulated: bool = False
    libraries: tuple[ModelFile, ...] = ()
    memory_limit: int | None = None
    session: OwnSession = field(default_factory=OwnSession)

    @classmethod
    def named(cls, name: str, options: Mapping[str, Value], threads: int | None) -> Target:
        """Look a target up in the catalogs, by its own name or its provider's."""
        target = cls(target_name(name), options, threads)
        known = target.profile.options
        for option in sorted(options.keys() - set(known)):
            raise unknown_name(f"option of the {target.name} provider", option, known)
        return target

    @classmethod
    def of(cls, spec: Spec) -> Target:
        """Make the target of a study."""
        target = cls.named(spec.ep, spec.ep_option, spec.threads)
        target = replace(target, document=spec.ep_document, runner=spec.runner)
        target = replace(target, libraries=_libraries(spec), memory_limit=spec.memory_limit)
        target = replace(target, session=spec.session or OwnSession())
        if spec.ep_document and not target.profile.document_option:
            raise InputError(f"The {target.name} provider takes no configuration file.")
        return target

    @property
    def profile(self) -> Profile:
        """What the catalog says of it."""
        return profiles()[self.name]

    @property
    def offloads(self) -> bool:
        """Whether it is a provider that can leave nodes to the CPU."""
        return self.profile.provider != CPU

    @property
    def emulator(self) -> str:
        """The emulator that runs in place of its hardware, if any."""
        return self.profile.emulator if self.emulated else ""

    @property
    def local(self) -> bool:
        """Whether it is this Python's own CPU provider, which the builder process can time."""
        return not (self.offloads or self.runner)

    def found(self, runtime: Runtime) -> Target:
        """Refuse a runtime without the provider, where it would silently use the CPU."""
        profile = self.profile
        if profile.provider not in runtime.providers:
            where = f"under the runner `{self.runner}`" if self.runner else "here"
            why = runtime.problems.get(profile.plugin, "")
            raise InputError(
                f"onnxruntime {runtime.version} {where} has no {profile.provider}"
                f"{f' ({why})' if why else ''}. To get it: {profile.install}."
            )
        kinds = {d.kind for d in runtime.devices if d.provider == profile.provider}
        possible = runtime.machine in (profile.emulator_machines or [runtime.machine])
        return replace(self, emulated=bool(profile.emulator and kinds == {"CPU"} and possible))

    def on_cpu(self) -> Target:
        """Return the CPU target with the same thread count."""
        return Target("cpu", {}, self.threads, runner=self.runner)

    def reference_plan(self) -> Plan:
        """Plan the session whose outputs are right by definition."""
        return self.on_cpu().plan([UNOPTIMIZED])

    def plan(self, settings: Iterable[Setting] = ()) -> Plan:
        """Plan a session; with no settings, the baseline's."""
        plan, profile, settings = self._default_plan(), self.profile, list(settings)
        for setting in settings:
            match setting.place:
                case "option":
                    plan.options[setting.key] = setting.value
                case "config":
                    plan.config[setting.key] = text(setting.value)
                case "provider_option":
                    plan.provider_options[setting.key] = text(setting.value)
                case "document":
                    assign(plan.documents[profile.document_option], setting.key, setting.value)
                case "serving":
                    plan.serving[setting.key] = setting.value
        if disabled := sorted(s.key for s in settings if s.place == "disabled_optimizer"):
            own = self.session.config.get(_DISABLED_OPTIMIZERS)
            plan.config[_DISABLED_OPTIMIZERS] = ";".join(filter(None, [own, *disabled]))
        self._keep_on_cpu(plan, [s for s in settings if s.place == "cpu_node"])
        plan.provider_options.update({k: text(v) for k, v in self.provider_options.items()})
        for option in self.provider_options:
            plan.documents.pop(option, None)
            if (default := profile.replaces.get(option, "")) not in self.provider_options:
                plan.provider_options.pop(default, None)
        if self.threads:
            plan.options["intra_op_num_threads"] = self.threads
            if profile.threads_option:
                plan.provider_options.setdefault(profile.threads_option, str(self.threads))
        captures = (plan.config | plan.provider_options).get(profile.capture_option, "")
        return replace(plan, fixed_buffers=captures.lower() in ("1", "true"))

    def _default_plan(self) -> Plan:
        profile = self.profile
        document = copy.deepcopy(dict(self.document or profile.document))
        return Plan(
            provider=profile.provider,
            provider_options={key: text(value) for key, value in profile.defaults.items()},
            options=self.session.options | profile.session_options,
            config=dict(self.session.config),
            documents={profile.document_option: document} if profile.document_option else {},
            environment=dict(profile.emulator_environment) if self.emulated else {},
            plugin=profile.plugin,
            bind=profile.bind,
        )

    def _keep_on_cpu(self, plan: Plan, nodes: list[Setting]) -> None:
        how = self.profile.keep_on_cpu
        if how and nodes and how.by == "node":
            plan.provider_options[how.option] = "\n".join(sorted({node.key for node in nodes}))
        elif how and nodes:
            operators = sorted({str(node.value) for node in nodes})
            plan.documents[how.option] = {how.key: dict.fromkeys(operators, "cpu")}


def text(value: Value) -> str:
    """Write a value as the runtime's options take it."""
    return str(int(value) if isinstance(value, bool) else value)


def _libraries(spec: Spec) -> tuple[ModelFile, ...]:
    paths = dict.fromkeys(spec.custom_ops)
    if len({path.name for path in paths}) < len(paths):
        raise InputError("Two libraries in --custom-ops have one name. Rename one of them.")
    try:
        return tuple(map(ModelFile.read, paths))
    except OSError as error:
        raise InputError(f"Cannot read the library {error.filename}: {error.strerror}.") from None
