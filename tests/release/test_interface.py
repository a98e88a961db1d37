"""Every name, parameter, command, flag and setting of the release is still there."""

import pytest

import autotune
from tests.release.helpers import SNAPSHOT, installed_interface, read_json

RELEASED = read_json(SNAPSHOT)
PLACES = ("model", "inputs", "dataset", "custom_ops", "runner")
JUDGING = (
    *("ep", "ep_option", "ep_document", "threads", "require_offload", "freeze_shapes"),
    *("inputs", "dataset", "batch_size", "shape", "distribution", "seed", "custom_ops", "runner"),
    *("quality", "measure", "mask", "evaluator", "max_drop", "lower_is_better"),
    *("objective", "criterion", "limit"),
)


@pytest.fixture(scope="module")
def today():
    return installed_interface()


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_the_same_calls(today, name):
    then, now = RELEASED["names"][name], today["names"][name]
    if "bases" in then:
        assert set(then["bases"]) <= set(now["bases"])
        return
    then, now = then["parameters"], now["parameters"]
    for key, parameter in then.items():
        # A caller never writes the name of **settings.
        same = now.values() if parameter["kind"] == "VAR_KEYWORD" else [now[key]]
        assert any(parameter.items() <= each.items() for each in same), key
    positional = [key for key, each in then.items() if each["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert list(now)[: len(positional)] == positional
    for added in now.keys() - then.keys():
        assert "default" in now[added] or now[added]["kind"].startswith("VAR_")


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_takes_the_same_words(today, command):
    then, now = RELEASED["commands"][command], today["commands"][command]
    assert then["options"].keys() <= now["options"].keys()
    for flag, usage in now["options"].items():
        before = then["options"].get(flag, usage | {"required": False})
        assert usage["value"] == before["value"], flag
        assert usage["repeats"] >= before["repeats"], flag
        assert usage["required"] <= before["required"], flag
    count = len(then["arguments"])
    for before, usage in zip(then["arguments"], now["arguments"][:count], strict=True):
        assert usage["repeats"] >= before["repeats"]
        assert usage["required"] <= before["required"]
    assert not any(usage["required"] for usage in now["arguments"][count:])


def unknown(call, names):
    """List the settings that a call does not know. Names are checked before values and files."""
    found = []
    for name in [*names, "no_such_setting"]:
        with pytest.raises(autotune.InputError) as refusal:
            call({name: -1})
        if str(refusal.value).startswith("Unknown setting"):
            found.append(name)
    return found


def test_every_setting_is_known(project):
    model, stored = "lookup/model.onnx", [*PLACES, "budget", "trials", "leave_out"]
    calls = [
        (lambda s: autotune.tune(model, **s), set(RELEASED["settings"]) - {"model"}),
        (lambda s: autotune.validate(model, model, **s), JUDGING),
        (lambda s: autotune.replay("absent", **s), [*PLACES, "evaluator"]),
        (lambda s: autotune.resume("absent", **s), [*stored, "storage", "memory_limit"]),
    ]
    for call, names in calls:
        assert unknown(call, names) == ["no_such_setting"]
