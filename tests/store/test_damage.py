"""A study.db that is damaged, or cannot be written."""

import os
import random
import shutil
import subprocess
import sys

import pytest

import autotune
from autotune.commands.status import status
from autotune.commands.trials import read_table
from autotune.evaluate.records import Finalist
from autotune.objective.errors import Errors
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.database import Damaged
from autotune.store.records import Result
from autotune.store.store import Store
from autotune.study.progress import Progress
from autotune.study.state import FINALISTS
from autotune.study.worker import work
from tests.support import COMMAND

PAGE = 4096


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Store.create(folder, Spec(model=folder / "model.onnx"))
    with Store.open(folder) as store:
        for number in range(3):
            store.claim(Recipe({"knob": number}), "queued", {}, {})
            store.finish(number, Result("measured", log=("line " * 2000,)), [1.5 + number])
        store.put(FINALISTS, [Finalist(2, Recipe(), Errors(), {"knob": 3.25})])
    return folder


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "study")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if "lock" not in file.name}


HARMS = {
    "cut": lambda data: data[:-1000],
    "cut by a page": lambda data: data[:-PAGE],
    "empty": lambda data: b"",
    "zeroed page": lambda data: data[:-PAGE] + bytes(PAGE),
    "digit of a finalist": lambda data: data.replace(b"3.25", b"9.25"),
    "digit of a recipe": lambda data: data.replace(b'{"knob": 1}', b'{"knob": 7}'),
    "trial's text": lambda data: data.replace(b"line line", b"line l\xffne"),
    "setting": lambda data: data.replace(b'"threads"', b'"thr\xffads"'),
}


@pytest.mark.parametrize("harm", HARMS)
def test_every_command_names_the_damage_and_changes_nothing(folder, harm, capfd):
    (folder / "study.db").write_bytes(HARMS[harm]((folder / "study.db").read_bytes()))
    before = contents(folder)
    for command in (
        status,
        autotune.trials,
        autotune.resume,
        lambda _: autotune.export(folder, 0, folder.parent / "out"),
        lambda _: autotune.tune("m.onnx", warm_start=[folder], out=folder.parent / "out"),
        lambda _: work(folder, None, {}, 30, Progress()),
    ):
        with pytest.raises(Damaged, match=r"study\.db is damaged") as refusal:
            command(folder)
        assert "is lost" not in str(refusal.value)
    assert contents(folder) == before
    assert not capfd.readouterr().err


def test_a_changed_byte_is_refused_or_changes_no_answer(folder):
    data, expected = (folder / "study.db").read_bytes(), (status(folder), read_table(folder))
    rng, refused = random.Random(0), 0
    for place in rng.sample([i for i, byte in enumerate(data) if byte], 25):
        changed = bytearray(data)
        changed[place] ^= 1 << rng.randrange(8)
        (folder / "study.db").write_bytes(changed)
        try:
            assert (status(folder), read_table(folder)) == expected
        except Damaged:
            refused += 1
    assert refused > 12


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX permissions")
@pytest.mark.parametrize("journal", [False, True])
def test_a_read_only_study_can_be_read_but_not_resumed(folder, tmp_path, journal):
    with Store.open(folder) as store:
        if journal:  # As a backup of a running study has it.
            store.claim(Recipe(), "queued", {}, {})
            ignore = shutil.ignore_patterns("*-shm")
            folder = shutil.copytree(folder, tmp_path / "backup", ignore=ignore)
    before = contents(folder)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    # Root is bound by permissions only without this capability.
    bound = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)

    def run(command):
        words = [*bound, *COMMAND, command, folder]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    shown = run("status")
    assert f"{3 + journal} trials" in shown.stdout, shown.stderr
    if not journal:
        refused = run("resume")
        assert (refused.returncode, "read-only" in refused.stderr) == (2, True)
    assert contents(folder) == before
