"""Write project.tar.xz and interface.json with release 0.1.0 (commit f358952).

    ENVIRONMENT_OF_THE_RELEASE/bin/python -m tests.release.make_fixtures

It works in /srv/project, which must not exist, so that no file holds anyone's own path. The two
files record what users have: never write them again with later code to make a test pass.

    lookup, mlp, cnn, encoder   a model and its feeds; cnn and encoder also have a recipe.json
    finished, interrupted       studies of lookup; the first is `improved` by a graph rewrite
    quantized                   a study of mlp, whose bundle holds a calibration.json
    kernel, padding             builds of cnn with toom_cook, and of encoder with trim_padding
    cache                       kernels.json and models/
"""

import json
import os
import shutil
import signal
import sqlite3
import tarfile
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path

import numpy as np
import onnx

from tests.release.helpers import (
    ARCHIVE,
    ORIGIN,
    SNAPSHOT,
    installed_interface,
    optuna_study,
    run,
    start,
)
from tests.release.models import FEEDS, MODELS

# Tables whose keys depend on the model or the search, and so are no part of a format.
DATA_KEYS = {
    *("knobs", "trials", "gains", "importance", "operators", "toolchain", "amounts", "sites"),
    *("defaults", "cached", "active", "parameters", "values"),
}


def write_models():
    for name, make in MODELS.items():
        Path(name, "inputs").mkdir(parents=True)
        onnx.save(make(), f"{name}/model.onnx")
        rng = np.random.default_rng(0)
        for index in range(8):
            np.savez(f"{name}/inputs/{index}.npz", **FEEDS[name](rng, 1))


def on(model):
    return f"{model}/model.onnx --inputs {model}/inputs --threads 1"


def interrupt():
    with start(*f"tune {on('lookup')} --out interrupted".split()) as process:
        next(line for line in process.stderr if "leader #" in line)
        study = optuna_study("interrupted")
        while len(trials := study.trials) < 3 or trials[-1].state.is_finished():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130


def pinned_recipe(model, flags, scratch):
    """Write the recipe of a pinned trial: on so small a model it would not win a search."""
    run(*f"tune {on(model)} {flags} --trials 1 --out {scratch / model}".split())
    recipe = optuna_study(scratch / model).trials[0].user_attrs["recipe"]
    assert recipe["transforms"] or recipe["sites"]
    Path(model, "recipe.json").write_text(json.dumps(recipe, indent=2))


def add_keys(keys, value):
    """Gather the keys of a document as a tree, with those of a list's items merged."""
    if isinstance(value, list):
        for item in value:
            add_keys(keys, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            is_data = key in DATA_KEYS and isinstance(item, dict)
            add_keys(keys.setdefault(key, {}), None if is_data else item)


def use_the_release(scratch):
    """Run every command that has --json, and return the keys that each printed."""
    keys = {}

    def call(command, words=""):
        print(command, words, flush=True)
        document = json.loads(run(*command.split(), *words.split(), "--json"))
        add_keys(keys.setdefault(command, {}), document)
        return document

    call("kernels calibrate", "toom_cook --threads 1 --time-limit 5s")
    call("kernels set", "strassen min_size=384 --threads 1")
    interrupt()
    # No study tries this flag first by itself, so it shows when one starts from this champion.
    report = call("tune", f"{on('lookup')} --set memory_pattern=false --trials 4 --out finished")
    assert report["verdict"] == "improved"
    # uint8 weights, because int8 ones saturate on processors without VNNI.
    static = "--set quantize=static_qdq --set quantize.weight_type=uint8 --space quantization"
    call("tune", f"{on('mlp')} {static} --quality 0.1 --objective size --trials 1 --out quantized")
    tiles = "--set toom_cook=true --set toom_cook.tile=4 --set toom_cook.min_size=1"
    pinned_recipe("cnn", f"--space flags {tiles}", scratch)
    pinned_recipe("encoder", "--space flags --set trim_padding=true", scratch)
    call("build", f"{on('cnn')} --recipe cnn/recipe.json --out kernel")
    call("build", f"{on('encoder')} --recipe encoder/recipe.json --out padding")

    copy = shutil.copytree("finished", scratch / "copy")
    call("status", "finished")
    call("status", "interrupted")
    call("trials", "finished")
    call("replay", "finished")
    call("export", f"{copy} --trial 0 --out {scratch / 'exported'}")
    call("worker", f"{copy} --wait 0.1s")
    call("resume", f"{copy} --trials 5")
    call("validate", "lookup/model.onnx finished/bundle/champion.onnx --inputs lookup/inputs")
    call("inspect", on("lookup"))
    call("targets")
    call("kernels list", "--threads 1")
    call("kernels compare", "toom_cook --parameter tile=default,4 --cases 32x --criterion sum")
    call("kernels cache path")
    call("kernels cache inspect", "--threads 1")
    call("kernels cache remove", f"--cache {scratch / 'none.json'}")
    return keys


def pack():
    def anonymous(member):
        if member.name.endswith(("lock", "turns", "scratch", "-shm", "-wal")):
            return None
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for path in Path().glob("*/study.db"):
        # Freed pages hold the name of the machine that worked on the study.
        with closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymous)


def main():
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "AUTOTUNE_CACHE_DIR": f"{ORIGIN}/cache"}
    Path(ORIGIN).mkdir()
    with chdir(ORIGIN), tempfile.TemporaryDirectory(dir=ORIGIN) as scratch:
        assert run("--version").strip() == "0.1.0"
        write_models()
        snapshot = installed_interface() | {"json": use_the_release(Path(scratch))}
        # A storage URL may hold a password, so a study does not store that setting.
        snapshot["settings"] = [*optuna_study("finished").user_attrs["spec"], "storage"]
        SNAPSHOT.write_text(json.dumps(snapshot, indent=1) + "\n")
        shutil.rmtree(scratch)
        pack()
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    main()
