"""The same random layers under sanitizers and on emulated processors, through driver.c."""

import io
import platform
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from autotune.native import compiler
from autotune.native.layer import DOMAIN, Layer
from autotune.native.machine import INSTRUCTION_SETS, Machine
from autotune.native.schedule import INTEGER_FORMATS
from autotune.transforms.native.stage import join
from tests.native import layers
from tests.native.layers import (
    FAMILIES,
    HERE,
    error,
    lowered,
    random_net,
    random_schedule,
    session,
    tolerance,
)
from tests.native.sequences import chain, separable
from tests.providers import need

pytestmark = [
    pytest.mark.slow,
    layers.needs_kernels,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the driver runs on x86 Linux"),
]

# All layers of a sequence get one schedule from the driver, so it must suit any layer.
SEQUENCE = Layer("matmul", channels=1)


def program(name):
    need(shutil.which(name), name)
    return name


@pytest.fixture(scope="module")
def recorded():
    """Each native node's inputs and output, as the standard operators give them."""
    net = random_net(FAMILIES, 8, seed=2)
    alone = {node.name for node in net.nodes}
    # The driver gives one output, so a node without a kernel ends each sequence.
    for family in [chain] * 12 + [separable] * 3:
        net.outputs.append(net.op("CumSum", family(net), net.const(0, np.int64)))
    model, outcome = lowered(net.proto())
    outcome = join(model, replace(outcome, left=alone), HERE | {"join": True})
    nodes = [node for node in model.graph if node.domain == DOMAIN]
    known = {name: w.const_value.numpy() for name, w in model.graph.initializers.items()}
    computed = {x: None for n in nodes for x in (*n.inputs, *n.outputs) if x.producer()}
    model.graph.outputs.extend([x for x in computed if not x.is_graph_output()])
    standard, names, cases = session(model, optimize=False), sorted({n.op_type for n in nodes}), []
    for feed in (net.feed() for _ in range(2)):
        outputs = zip(model.graph.outputs, standard.run(None, feed), strict=True)
        values = known | feed | {y.name: array for y, array in outputs}
        for node in nodes:
            given, wanted = [values[x.name] for x in node.inputs], values[node.outputs[0].name]
            layer = SEQUENCE if "Sequence" in node.op_type else outcome.layers[node.name]
            cases.append((names.index(node.op_type), layer, given, wanted))
    return net, outcome.source, cases


def compile_in(folder, source, flags):
    compiler.copy_sources(folder)
    shutil.copy(Path(__file__).with_name("driver.c"), folder)
    (folder / "model.c").write_text(source)
    for name in ("kernels", "model"):
        compiler.run_compiler(folder, *flags, "-c", f"{name}.c", "-o", f"{name}.o")


def bare_driver(folder, source, machine, *more):
    compile_in(folder, source, [*compiler.flags(machine), *more])
    given = "-DBARE", "-nostdlib", "-static", "entry.c", "driver.c", "kernels.o", "model.o"
    compiler.run_compiler(folder, *compiler.entry_flags(machine), *given, "-o", "driver")
    return folder / "driver"


def drive(command, requests):
    """Give the number of operators, and each request's output or None."""
    data = io.BytesIO()
    for index, allocations, schedule, centering, given in requests:
        data.write(np.array([index, allocations, *schedule.numbers(), 1, 2, len(given)]).tobytes())
        for x in (np.array(centering, np.float32), *given):
            data.write(np.array([x.ndim, *x.shape]).tobytes() + x.tobytes())
    done = subprocess.run(command, input=data.getvalue(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    reply = io.BytesIO(done.stdout)

    def take(count, dtype=np.int64):
        return np.frombuffer(reply.read(count * np.dtype(dtype).itemsize), dtype)

    count, outputs = take(1)[0], []
    for _ in requests if count else ():
        shape = None if (rank := take(1)[0]) < 0 else take(rank)
        outputs.append(None if shape is None else take(shape.prod(), np.float32).reshape(shape))
    return count, outputs


def centering_values(rng, layer, schedule):
    own = layers.random_centering(rng, layer)
    return own.factors + own.direction if own and schedule.format in INTEGER_FORMATS else ()


def assert_right(command, recorded, widest):
    net, _, cases = recorded
    cases = [case for case in cases for _ in range(1 + 2 * case[1].multiplies)]
    schedules = [random_schedule(net, case[1], widest) for case in cases]
    rng = np.random.default_rng(0)
    requests = [
        (case[0], -1, each, centering_values(rng, case[1], each), case[2])
        for case, each in zip(cases, schedules, strict=True)
    ]
    for case, schedule, got in zip(cases, schedules, drive(command, requests)[1], strict=True):
        assert error(got, case[3]) <= tolerance(case[1], schedule), (case[1], schedule)


def test_no_kernel_touches_foreign_memory_or_leaks_even_when_memory_runs_out(recorded, tmp_path):
    checks = (
        "-O0",
        "-fsanitize=address,undefined",
        "-fsanitize-trap=undefined",
        "-fno-sanitize=function",
    )
    # The assembly and the masked loads of a real instruction set would hide accesses.
    flags = [
        *compiler.flags(Machine("linux", "avx2")),
        "-mcpu=baseline",
        "-ULANES",
        "-DLANES=4",
        *checks,
    ]
    compile_in(tmp_path, recorded[1], flags)
    compiler.run_compiler(tmp_path, *flags, "-c", "driver.c", "-o", "driver.o")
    objects = [tmp_path / f"{name}.o" for name in ("kernels", "model", "driver")]
    subprocess.run(
        [program("gcc"), "-fsanitize=address", *objects, "-lm", "-o", tmp_path / "driver"],
        check=True,
    )
    assert_right([tmp_path / "driver"], recorded, 3)

    net, _, cases = recorded
    starved = [
        (case, count, replace(random_schedule(net, case[1], 3), format="float"))
        for case in cases[::5] + cases[-6:]
        for count in range(12 if case[1] is SEQUENCE else 6)
    ]
    outputs = drive(
        [tmp_path / "driver"], [(case[0], n, s, (), case[2]) for case, n, s in starved]
    )[1]
    for (case, count, schedule), got in zip(starved, outputs, strict=True):
        assert got is None or (count and error(got, case[3]) <= tolerance(case[1], schedule))


@pytest.mark.parametrize("instructions", ["neon", "neon_dot"])
def test_neon_kernels_are_right(instructions, recorded, tmp_path):
    driver = bare_driver(tmp_path, recorded[1], Machine("linux", instructions))
    assert_right([program("qemu-aarch64"), "-cpu", "max", driver], recorded, 4)


def test_the_tiles_of_avx512_are_right_in_any_instructions(recorded, tmp_path):
    wide = "-O1", "-ULANES", "-DLANES=16", "-UREGISTERS", "-DREGISTERS=32", "-Wno-psabi"
    machine = Machine("linux", "avx2")
    assert_right([bare_driver(tmp_path, recorded[1], machine, *wide)], recorded, 4)
    # This library has no operator to offer to a processor without AVX2.
    assert drive([program("qemu-x86_64"), "-cpu", "Nehalem", tmp_path / "driver"], [])[0] == 0
    assert drive([program("qemu-x86_64"), "-cpu", "Haswell", tmp_path / "driver"], [])[0] > 0


@pytest.mark.parametrize(
    "machine",
    [
        *(Machine("linux", name) for name in INSTRUCTION_SETS if "avx512" in name),
        Machine("win32", "avx_vnni"),
        Machine("darwin", "neon_dot"),
    ],
    ids=str,
)
def test_a_library_builds_for_other_machines(machine):
    source = lowered(random_net([layers.conv, layers.elementwise], 3, seed=0).proto())[1].source
    assert {b"RegisterCustomOps", b"autotune_supported"} <= set(
        re.findall(
            rb"RegisterCustomOps|autotune_supported", compiler.compile_library(source, machine)
        )
    )


def test_a_dll_does_not_hold_the_time_of_its_build():
    source = lowered(random_net([layers.conv], 1, seed=0).proto())[1].source
    first = compiler.compile_library.__wrapped__(source, Machine("win32", "avx_vnni"))
    time.sleep(1)
    assert compiler.compile_library.__wrapped__(source, Machine("win32", "avx_vnni")) == first
