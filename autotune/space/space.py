"""The search space of one study, and how knob values become a recipe."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autotune.native.schedule import STOCK
from autotune.native.settings import NATIVE, WHOLE_MARGIN, NativeSettings, Schedules, schedules_key
from autotune.space.arguments import Arguments, from_stored
from autotune.space.evidence import Finding, Site
from autotune.space.knob import GraphChange, KeepOnCpu, Knob
from autotune.space.precision import KEEP_FLOAT, QUANTIZE, Ranking
from autotune.space.recipe import KEEP, Recipe
from autotune.space.sites import KernelParameters, SiteTimings, choose_sites
from autotune.spec import Value
from autotune.targets.placement import Partition
from autotune.targets.plan import Setting

# A threshold on partitions is in millionths of the model's arithmetic.
MILLION = 1_000_000
# A knob that touches less of a run than this cannot change the result.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Space:
    """The knobs that have evidence, and what was found for or against every knob."""

    knobs: tuple[Knob, ...]
    pinned: dict[str, Value]
    findings: dict[str, Finding]
    sites: dict[str, tuple[Site, ...]]
    excluded: tuple[str, ...] = ()
    rankings: dict[str, Ranking] = field(default_factory=dict)
    precision_notes: tuple[str, ...] = ()
    arguments: Arguments = field(default_factory=dict)
    keepable: dict[str, tuple[Partition, ...]] = field(default_factory=dict)
    # The quantization to start from, where nodes could not be timed to choose one.
    form: dict[str, Value] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    # The share of a run that each knob touches, where that is known and time is what counts.
    shares: dict[str, float] = field(default_factory=dict)
    # The tuned schedules of native layers, by `schedules_key`.
    schedules: dict[str, Schedules] = field(default_factory=dict)

    @property
    def free(self) -> list[Knob]:
        """The knobs that the search varies."""
        return [knob for knob in self.knobs if knob.name not in self.pinned]

    @property
    def quantization_promises(self) -> bool:
        """Whether a ranking expects quantization to gain more than the standard kernels."""
        return any(ranking.promising for ranking in self.rankings.values())

    def negligible(self, knob: str) -> bool:
        """Tell whether a knob touches too little of a run to be worth a trial of its own."""
        return self.shares.get(knob, 1) < NEGLIGIBLE

    def without(self, names: Collection[str]) -> Space:
        """Pin these knobs to their defaults."""
        off = {knob.name: knob.default for knob in self.free if knob.name in names}
        return replace(self, pinned=self.pinned | off)

    def settled(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Apply pins and defaults, and keep only the knobs that have an effect."""
        every = {k.name: values.get(k.name, k.default) for k in self.knobs} | self.pinned
        return {knob.name: every[knob.name] for knob in self.knobs if knob.active(every)}

    def changed(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Keep the settled values that differ from their defaults: the knobs of their recipe."""
        settled = self.settled(values)
        defaults = {knob.name: knob.default for knob in self.knobs}
        return {name: value for name, value in settled.items() if value != defaults[name]}

    def adopted(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Keep those of another study's values that this space has."""
        return {k.name: values[k.name] for k in self.free if values.get(k.name) in k.choices}

    def recipe(self, values: Mapping[str, Value], timings: SiteTimings) -> Recipe:
        """Work out what these values do. Knobs not among them keep their defaults."""
        settled = self.settled(values)
        active = [knob for knob in self.knobs if knob.name in settled]
        knobs = self.changed(settled)
        changed = [knob for knob in active if knob.name in knobs]

        def parameters(name: str) -> dict[str, Any]:
            own = (k for k in active if k.parameter and k.action.name == name)
            given = from_stored({name: {k.parameter: settled[k.name] for k in own}})
            found = self.arguments.get(name, {}) | given[name]
            return self._with_schedules(found) if name == NATIVE else found

        transforms = dict.fromkeys(knob.transform for knob in changed if knob.transform)
        used = dict.fromkeys(knob.kernel for knob in changed if knob.kernel)
        kernels = {name: KernelParameters(**parameters(name)) for name in used}
        sites = choose_sites(kernels, self.sites, timings)
        kept = [KEEP] if KEEP in self.arguments and (transforms or sites) else []
        return Recipe(
            knobs=knobs,
            transforms={name: parameters(name) for name in (*kept, *transforms)},
            sites=sites,
            session=tuple(s for knob in changed for s in self._settings(knob, settled[knob.name])),
            lossy=any(knob.lossy for knob in changed),
            float_nodes=self._float_nodes(settled) if QUANTIZE in transforms else {},
        )

    def _with_schedules(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Put the tuned schedules in the place of the two knobs that choose among them."""
        settings = NativeSettings(**given)
        tuned = self.schedules.get(schedules_key(settings.margin, lossy=settings.lossy))
        if tuned is None:
            centered = settings.margin < WHOLE_MARGIN and not settings.decodes
            return {**given, "sites": dict.fromkeys(self.excluded, STOCK), "centered": centered}
        rest = {name: value for name, value in given.items() if name not in ("margin", "lossy")}
        return rest | tuned.model_dump()

    def _settings(self, knob: Knob, value: Value) -> list[Setting]:
        match knob.action:
            case GraphChange():
                return []
            case KeepOnCpu(name):
                groups = self.keepable[name]
                kept = (g for g in groups if value is True or g.share * MILLION < int(value))
                return [Setting("cpu_node", *node) for group in kept for node in group.nodes]
        return [knob.setting(value)]

    def _float_nodes(self, settled: Mapping[str, Value]) -> dict[str, str]:
        """An unranked mode uses another's ranking: the same nodes tend to be sensitive."""
        other = next(iter(self.rankings.values()), None)
        ranking = self.rankings.get(str(settled[QUANTIZE]), other)
        ranked = ranking.float_nodes(int(settled.get(KEEP_FLOAT, 0))) if ranking else {}
        return ranked | dict.fromkeys(self.excluded, "--exclude names it")
