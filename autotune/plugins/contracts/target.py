"""The contract of every target's catalog, which holds whether or not its provider is installed."""

from __future__ import annotations

import itertools
import json
import re

from autotune.documents import shipped
from autotune.plugins.discovery import parts
from autotune.plugins.parts import Objective
from autotune.space.catalog import GROUPS, group_catalog, read_catalog
from autotune.space.knob import Knob
from autotune.space.recipe import show
from autotune.spec import Value
from autotune.targets.profile import profiles, target_catalogs
from autotune.targets.target import Target


def own_knobs(name: str) -> list[Knob]:
    own = {entry["name"] for entry in target_catalogs()[name].get("knob", [])}
    return [knob for knob in read_catalog(name).knobs if knob.name in own]


def session_knobs(name: str) -> list[Knob]:
    """Leave out those that change the graph, or whose values come from the feeds."""
    return [k for k in own_knobs(name) if k.stage == "session" and not k.shape_profile]


def others(knob: Knob) -> list[Value]:
    return [value for value in knob.choices if value != knob.default]


class TargetContract:
    """Checks the `[target]` table and the knobs of the target `name`."""

    def test_every_knob_has_a_reason_a_source_and_something_to_try(self, name: str) -> None:
        for knob in own_knobs(name):
            assert knob.why.endswith(".") and knob.source.startswith("https://"), knob.name
            assert others(knob), knob.name
            assert set(knob.model_dump()["writes"]) <= {show(value) for value in others(knob)}, (
                knob.name
            )
            assert all(knob.parse(value) == value for value in knob.choices), knob.name
            assert set(knob.against) <= {*shipped("objectives"), *parts(Objective)}, knob.name

    def test_no_knob_hides_a_shared_one(self, name: str) -> None:
        shared = {knob["name"] for group in GROUPS for knob in group_catalog(group)["knob"]}
        assert not shared & {knob.name for knob in own_knobs(name)}

    def test_every_option_that_the_catalog_uses_is_one_of_the_providers(self, name: str) -> None:
        profile = profiles()[name]
        used = {
            *(knob.provider_option for knob in own_knobs(name)),
            *profile.defaults,
            *profile.replaces,
            *profile.reasons.options,
            *(profile.probe.options if profile.probe else ()),
            *itertools.chain(*profile.devices.values()),
            *profile.ignored_options,
            *profile.cache.own,
            *profile.cache.shared,
            *profile.cache.options,
            *(profile.context_options.embedded if profile.context_options else ()),
            *(profile.context_options.external if profile.context_options else ()),
            profile.keep_on_cpu and profile.keep_on_cpu.option,
            profile.threads_option,
            profile.document_option,
        }
        assert set(filter(None, used)) <= set(profile.options)

    def test_every_value_changes_the_plan_in_a_way_of_its_own(self, name: str) -> None:
        target = Target.named(name, {}, None)
        plans = [
            target.plan([k.setting(value)]) for k in session_knobs(name) for value in others(k)
        ]
        texts = [json.dumps(plan.data()) for plan in [target.plan(), *plans]]
        assert len(set(texts)) == len(texts)

    def test_knobs_that_write_to_one_place_exclude_each_other(self, name: str) -> None:
        for first, second in itertools.combinations(session_knobs(name), 2):
            if first.setting(others(first)[0]).key == second.setting(others(second)[0]).key:
                assert not any(second.active({first.name: value}) for value in others(first))

    def test_first_values_belong_to_knobs(self, name: str) -> None:
        knobs = {knob.name: knob for knob in read_catalog(name).knobs}
        for knob, value in profiles()[name].first.items():
            assert value in knobs[knob].choices

    def test_advice_does_not_match_an_empty_log(self, name: str) -> None:
        assert not any(re.search(advice.match, "") for advice in profiles()[name].advice)
