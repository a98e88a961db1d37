"""The contract that every whole-graph rewrite keeps, on the real runtime."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice

import onnx

from autotune.plugins.contracts.graphs import (
    Feed,
    assert_normal_form,
    assert_same_outputs,
    normalized,
    serialized,
)
from autotune.space.catalog import read_catalog
from autotune.transforms.base import Settings
from autotune.transforms.registry import REWRITE, STAGED

# A model and its feeds, best of several sizes.
Example = tuple[onnx.ModelProto, Sequence[Feed]]


class RewriteContract:
    """Runs the rewrite `name` on the models that `matches` and `near_misses` give."""

    def matches(self, name: str) -> Iterable[Example]:
        """Give models in which the pattern occurs."""
        raise NotImplementedError

    def near_misses(self, name: str) -> Iterable[Example]:
        """Give models that resemble the pattern, but in which the rewrite would be wrong."""
        raise NotImplementedError

    def settings(self, name: str) -> Settings:
        """Give the values of its knobs, by parameter. These are the defaults."""
        own = (knob for knob in read_catalog("cpu").knobs if knob.transform == name)
        return {knob.parameter: knob.default for knob in own if knob.parameter}

    def test_a_match_is_rewritten_and_stays_right(self, name: str) -> None:
        rewrite, settings, examples = STAGED[name], self.settings(name), [*self.matches(name)]
        assert examples
        for index, (original, feeds) in enumerate(examples):
            source = normalized(original)
            untouched, model, again = serialized(source), source.clone(), source.clone()
            outcome = rewrite(model, settings)
            assert feeds and outcome.sites and not outcome.declined, index
            assert set(outcome.sites) <= {node.name for node in source.graph.all_nodes()}
            assert_normal_form(original, model)
            assert_same_outputs(original, model, feeds, optimize=index % 2 == 0)
            assert rewrite(again, settings) == outcome
            assert serialized(again) == serialized(model), "it builds other bytes each time"
            assert serialized(source) == untouched, "it changed a weight that clones share"

    def test_a_near_miss_is_declined_and_left_untouched(self, name: str) -> None:
        rewrite, settings, examples = STAGED[name], self.settings(name), [*self.near_misses(name)]
        assert examples
        for index, (original, _) in enumerate(examples):
            model = normalized(original)
            before = serialized(model)
            outcome = rewrite(model, settings)
            assert outcome.declined and not outcome.sites, index
            assert serialized(model) == before

    def test_all_rewrites_in_turn_stay_right(self, name: str) -> None:
        settings: dict[str, Settings] = {each: {} for each in REWRITE}
        settings[name] = self.settings(name)
        for original, feeds in (*islice(self.near_misses(name), 2), *islice(self.matches(name), 6)):
            model = normalized(original)
            for each, own in settings.items():
                STAGED[each](model, own)
            assert_normal_form(original, model)
            assert_same_outputs(original, model, feeds)
