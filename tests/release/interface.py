"""Print the public interface of the installed autotune as JSON. Run it as a script."""

import importlib
import inspect
import json
import runpy
from unittest import mock

import typer

MODULES = ("autotune", "autotune.kernels")


def describe_name(value):
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:]]
        return {"bases": [name for name in bases if name.endswith(("Error", "Exception"))]}
    parameters = {}
    for name, parameter in inspect.signature(value).parameters.items():
        parameters[name] = {"kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            parameters[name]["default"] = repr(parameter.default)
    return {"parameters": parameters}


def describe_commands(command, words):
    options, arguments = {}, []
    for each in command.params:
        if each.param_type_name == "argument":
            arguments.append({"required": each.required, "repeats": each.nargs == -1})
            continue
        usage = {"value": not each.is_flag, "repeats": each.multiple, "required": each.required}
        options |= dict.fromkeys([*each.opts, *each.secondary_opts], usage)
    found = {" ".join(words): {"arguments": arguments, "options": options}}
    for name, child in getattr(command, "commands", {}).items():
        found |= describe_commands(child, [*words, name])
    return found


def command_line():
    """Catch the application as `python -m autotune` starts it, wherever it is defined."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        runpy.run_module("autotune", run_name="__main__")
    return typer.main.get_command(call.call_args.args[0])


if __name__ == "__main__":
    names = {
        f"{module.__name__}.{name}": describe_name(getattr(module, name))
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    print(json.dumps({"names": names, "commands": describe_commands(command_line(), ["autotune"])}))
