"""The kernels' scratch memory, with an allocator that counts."""

import ctypes
import sys
from pathlib import Path

import pytest

from autotune.native import compiler
from tests.native.layers import MACHINE, needs_kernels

pytestmark = [needs_kernels, pytest.mark.skipif(sys.platform != "linux", reason="it builds a .so")]


def test_threads_that_share_a_slot_reuse_their_buffers(tmp_path):
    given = f"-I{compiler.SOURCES}", "-Wno-unused-function", Path(__file__).with_name("scratch.c")
    compiler.run_compiler(
        tmp_path, *compiler.flags(MACHINE), *given, "-shared", "-nostdlib", "-o", "scratch.so"
    )
    assert ctypes.CDLL(str(tmp_path / "scratch.so")).allocations() == 2
