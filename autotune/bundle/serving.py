"""The session plan in other languages: loaders for C++, C# and Node, and Triton's config."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from autotune.builder.cache import CHAMPION
from autotune.bundle.contents import NATIVE_FOLDER
from autotune.targets.plan import Plan

SERVING = "serving"
_CPU = "CPUExecutionProvider"
_LEVEL, _MODE = "graph_optimization_level", "execution_mode"
_CHOICES: Mapping[str, Mapping[str, Mapping[Any, str]]] = {
    "load.hpp": {
        "enable_cpu_mem_arena": {True: "EnableCpuMemArena()", False: "DisableCpuMemArena()"},
        "enable_mem_pattern": {True: "EnableMemPattern()", False: "DisableMemPattern()"},
    },
    "load.mjs": {
        _LEVEL: {
            "ORT_DISABLE_ALL": 'graphOptimizationLevel: "disabled"',
            "ORT_ENABLE_BASIC": 'graphOptimizationLevel: "basic"',
            "ORT_ENABLE_EXTENDED": 'graphOptimizationLevel: "extended"',
            "ORT_ENABLE_LAYOUT": 'graphOptimizationLevel: "layout"',
            "ORT_ENABLE_ALL": 'graphOptimizationLevel: "all"',
        },
        _MODE: {
            "ORT_SEQUENTIAL": 'executionMode: "sequential"',
            "ORT_PARALLEL": 'executionMode: "parallel"',
        },
    },
    "config.pbtxt": {
        _LEVEL: {
            "ORT_DISABLE_ALL": "optimization { graph { level: 2 } }",
            "ORT_ENABLE_BASIC": "optimization { graph { level: -1 } }",
            "ORT_ENABLE_EXTENDED": "optimization { graph { level: 1 } }",
            "ORT_ENABLE_ALL": "optimization { graph { level: 0 } }",
        },
        _MODE: {
            mode: f'parameters {{ key: "execution_mode" value {{ string_value: "{index}" }} }}'
            for index, mode in enumerate(("ORT_SEQUENTIAL", "ORT_PARALLEL"))
        },
    },
}
# How each file sets an option, with its value in place of {}.
_FORMS: Mapping[str, Mapping[str, str]] = {
    "load.hpp": {
        _LEVEL: "SetGraphOptimizationLevel({})",
        _MODE: "SetExecutionMode({})",
        "intra_op_num_threads": "SetIntraOpNumThreads({})",
        "inter_op_num_threads": "SetInterOpNumThreads({})",
        "use_deterministic_compute": "SetDeterministicCompute({})",
    },
    "Load.cs": {
        _LEVEL: "GraphOptimizationLevel = GraphOptimizationLevel.{}",
        _MODE: "ExecutionMode = ExecutionMode.{}",
        "intra_op_num_threads": "IntraOpNumThreads = {}",
        "inter_op_num_threads": "InterOpNumThreads = {}",
        "enable_cpu_mem_arena": "EnableCpuMemArena = {}",
        "enable_mem_pattern": "EnableMemoryPattern = {}",
    },
    "load.mjs": {
        "intra_op_num_threads": "intraOpNumThreads: {}",
        "inter_op_num_threads": "interOpNumThreads: {}",
        "enable_cpu_mem_arena": "enableCpuMemArena: {}",
        "enable_mem_pattern": "enableMemPattern: {}",
    },
    "config.pbtxt": {
        option: f'parameters {{{{ key: "{key}" value {{{{ string_value: "{{}}" }}}} }}}}'
        for option, key in {
            "intra_op_num_threads": "intra_op_thread_count",
            "inter_op_num_threads": "inter_op_thread_count",
            "enable_cpu_mem_arena": "enable_mem_arena",
            "enable_mem_pattern": "enable_mem_pattern",
        }.items()
    },
}


def serving_files(plan: Plan, libraries: Sequence[str]) -> dict[str, str]:
    """Give each file's text by its name. A file lists the settings that it cannot express."""
    if plan.provider != _CPU:
        return {}
    files = {}
    for name, forms in _FORMS.items():
        lines, lacks = [], [*plan.environment, *plan.provider_options]
        for option, value in plan.options.items():
            if option in forms:
                lines.append(forms[option].format(json.dumps(value).strip('"')))
            elif line := _CHOICES.get(name, {}).get(option, {}).get(value):
                lines.append(line)
            else:
                lacks.append(option)
        files[name] = (
            _templates()
            .get_template(f"{name}.jinja")
            .render(
                champion=CHAMPION,
                options=lines,
                config=plan.config,
                libraries=libraries,
                native=[each for each in libraries if each.startswith(f"{NATIVE_FOLDER}/")],
                lacks=lacks,
            )
        )
    return files


def _c_string(text: str) -> str:
    """Quote text for C++ and for protobuf. A question mark could begin a trigraph."""
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.bundle", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"c": _c_string, "json": json.dumps}
    return environment
