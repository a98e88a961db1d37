"""A target turns settings into a session plan for one execution provider."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.errors import InputError
from autotune.measure.replies import Runtime
from autotune.model.facts import ModelFile
from autotune.spec import OwnSession, Spec, Value
from autotune.targets import openvino
from autotune.targets.document import assign
from autotune.targets.plan import Plan, Setting
from autotune.targets.profile import PLUGIN, Profile, profiles, target_name

CPU = "CPUExecutionProvider"
UNOPTIMIZED = Setting("option", "graph_optimization_level", "ORT_DISABLE_ALL")
PROFILE_ENDS = ("min", "opt", "max")
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"


@dataclass(frozen=True)
class Target:
    """A provider, with what the user fixed for the baseline and every candidate alike.

    `runner` is the command that starts its worker processes' Python, unless that is this one.
    `emulated` is known once a worker process has listed the devices: see `found`.
    `libraries` hold the model's custom operators. Every plan starts from the user's own `session`.
    `library` is the path of `--ep-library`. Whether the provider is loaded `as_plugin`, and which
    `provider` an unknown library holds, are known from `found` too. With `caches`, sessions reuse
    what the provider compiled for earlier ones.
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
    library: str = ""
    as_plugin: bool = False
    provider: str = ""
    caches: bool = False

    @classmethod
    def named(cls, name: str, options: Mapping[str, Value], threads: int | None) -> Target:
        """Look a target up in the catalogs, by its own name or its provider's."""
        return cls(target_name(name), options, threads)

    @classmethod
    def of(cls, spec: Spec) -> Target:
        """Make the target of a study."""
        target = cls.named(spec.ep, spec.ep_option, spec.threads)
        target = replace(target, document=spec.ep_document, runner=spec.runner)
        target = replace(target, libraries=_libraries(spec), memory_limit=spec.memory_limit)
        target = replace(target, session=spec.session or OwnSession())
        target = replace(target, library=str(spec.ep_library or ""))
        if target.name == PLUGIN and not target.library:
            raise InputError(f"--ep {PLUGIN} needs the provider's library: give --ep-library PATH.")
        if target.library and not target.offloads:
            raise InputError("--ep-library holds another provider than the CPU's. Leave --ep out.")
        if spec.ep_document and not target.profile.document_option:
            raise InputError(f"The {target.name} provider takes no configuration file.")
        return target

    @property
    def profile(self) -> Profile:
        """What the catalog says of it."""
        profile = profiles()[self.name]
        return profile.model_copy(update={"provider": self.provider}) if self.provider else profile

    @property
    def unknown_options(self) -> list[str]:
        """The user's provider options that the catalog lacks."""
        return sorted(self.provider_options.keys() - set(self.profile.options))

    @property
    def device(self) -> str:
        """The kind of device that its options choose, if they choose one."""
        options = {
            k: str(v).lower()
            for k, v in (self.profile.defaults | dict(self.provider_options)).items()
        }
        chosen = (
            kind
            for kind, own in self.profile.devices.items()
            if all(options.get(key) == str(value).lower() for key, value in own.items())
        )
        return max(chosen, key=lambda kind: len(self.profile.devices[kind]), default="")

    @property
    def stores_context(self) -> bool:
        """Whether a champion is compiled ahead. For a CPU device it stays a portable model."""
        return self.profile.context and (self.device != "cpu" or not self.profile.built_in)

    @property
    def uses_caches(self) -> bool:
        """Whether its sessions get cache folders. OpenVINO's plugin has no option for one."""
        cache, profile = self.profile.cache, self.profile
        ignored = self.as_plugin and profile.provider == openvino.PROVIDER
        return self.caches and bool(cache.own or cache.shared) and not ignored

    def option_text(self, value: Value) -> str:
        """Write a value as the provider's options take it."""
        return str(value) if self.profile.switches_as_words else text(value)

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

    @property
    def one_local_thread(self) -> bool:
        """Whether a session runs on one core of this machine, and leaves the others alone."""
        return self.local and self.threads == 1

    def found(self, runtime: Runtime) -> Target:
        """Take in what a worker process has reported of its runtime."""
        profile = self.profile
        kinds = {d.kind for d in runtime.devices if d.provider == profile.provider}
        possible = runtime.machine in (profile.emulator_machines or [runtime.machine])
        return replace(
            self,
            emulated=bool(profile.emulator and kinds == {"CPU"} and possible),
            as_plugin=bool(self.library) or profile.plugin in runtime.plugins,
            provider=runtime.library_provider if self.name == PLUGIN else "",
        )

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
            self._apply(setting, plan)
        if disabled := sorted(s.key for s in settings if s.place == "disabled_optimizer"):
            own = self.session.config.get(_DISABLED_OPTIMIZERS)
            plan.config[_DISABLED_OPTIMIZERS] = ";".join(filter(None, [own, *disabled]))
        self._keep_on_cpu(plan, [s for s in settings if s.place == "cpu_node"])
        for option, value in self.provider_options.items():
            plan.provider_options[option] = self.option_text(value)
            plan.documents.pop(option, None)
            if (default := profile.replaces.get(option, "")) not in self.provider_options:
                plan.provider_options.pop(default, None)
                if not self.document:
                    plan.documents.pop(default, None)
        if self.threads:
            plan.options["intra_op_num_threads"] = self.threads
            if profile.threads_option:
                plan.provider_options.setdefault(profile.threads_option, str(self.threads))
        captures = (plan.config | plan.provider_options).get(profile.capture_option, "")
        plan = replace(plan, fixed_buffers=captures.lower() in ("1", "true"))
        return (
            openvino.as_plugin(plan)
            if self.as_plugin and plan.provider == openvino.PROVIDER
            else plan
        )

    def _apply(self, setting: Setting, plan: Plan) -> None:
        match setting.place:
            case "option":
                plan.options[setting.key] = setting.value
            case "config":
                plan.config[setting.key] = text(setting.value)
            case "provider_option":
                plan.provider_options[setting.key] = self.option_text(setting.value)
            case "document":
                assign(plan.documents[self.profile.document_option], setting.key, setting.value)
            case "serving":
                plan.serving[setting.key] = setting.value
            case "shape_profile":
                for end, shapes in zip(PROFILE_ENDS, str(setting.value).splitlines(), strict=False):
                    plan.provider_options[setting.key.replace("*", end)] = shapes

    def _default_plan(self) -> Plan:
        profile = self.profile
        document = copy.deepcopy(dict(self.document or profile.document))
        return Plan(
            provider=profile.provider,
            provider_options={k: self.option_text(v) for k, v in profile.defaults.items()},
            options=self.session.options | profile.session_options,
            config=dict(self.session.config),
            documents={profile.document_option: document} if profile.document_option else {},
            environment=dict(profile.emulator_environment) if self.emulated else {},
            plugin="" if profile.built_in and not self.as_plugin else profile.plugin,
            bind=profile.bind,
            behind=profile.behind,
            provider_library=self.library,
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
