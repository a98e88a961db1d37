"""The library's own declarations of the runtime's C API, against the runtime's header."""

import re
import sys
from pathlib import Path

import pytest

from autotune.native import compiler

# `make providers` puts it there.
HEADERS = Path(__file__).parents[2] / ".venv/headers/include/onnxruntime/core/session"
CHECKS = """
#include "onnxruntime_c_api.h"
#include "runtime.h"
#define PLACE(place, name, ...) _Static_assert(offsetof(OrtApi, name) == place * 8, #name);
RUNTIME_FUNCTIONS(PLACE)
#define FIELD(name) _Static_assert(offsetof(OrtCustomOp, name) == offsetof(Operator, name), #name);
_Static_assert(sizeof(OrtCustomOp) <= offsetof(Operator, sequence), "the sequence comes after it");
_Static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi), "GetApi");
_Static_assert(API_VERSION <= ORT_API_VERSION && STATUS_FAIL == (int)ORT_FAIL, "constants");
_Static_assert(ELEMENT_FLOAT == (int)ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, "float");
_Static_assert(VARIADIC == (int)INPUT_OUTPUT_VARIADIC, "variadic");
_Static_assert(!INPUT_OUTPUT_REQUIRED && !OrtMemTypeDefault, "defaults");
"""


@pytest.mark.skipif(
    not HEADERS.is_dir(), reason="`make providers` fetches the header with micromamba"
)
@pytest.mark.skipif(sys.platform == "win32", reason="the header is in a Linux package")
def test_every_declaration_matches_the_header(tmp_path):
    own = (compiler.SOURCES / "runtime.h").read_text()
    fields = re.findall(r"\*((?:Get|Create|Kernel)\w+)", own.partition("struct Operator {")[2])
    assert len(fields) == 18
    (tmp_path / "checks.c").write_text(CHECKS + "".join(f"FIELD({name})\n" for name in fields))
    compiler.run_compiler(
        tmp_path, f"-I{HEADERS}", f"-I{compiler.SOURCES}", "-c", "checks.c", "-o", "checks.o"
    )

    header = (HEADERS / "onnxruntime_c_api.h").read_text()
    for name, arguments in re.findall(
        r"F\(\d+, (\w+), (.*?)\) *(?:\\\n  F|\n)", own.replace("F(", "F F("), re.DOTALL
    ):
        if found := re.search(
            rf"ORT_API2_STATUS\({name},(.*?)\)( ORT_ALL_ARGS_NONNULL)?;", header, re.DOTALL
        ):
            flat = [re.sub(r"\([^()]*\)", "", text).count(",") for text in (found[1], arguments)]
            assert flat[0] == flat[1], name
        else:
            assert name in ("CreateStatus", "ReleaseStatus")
