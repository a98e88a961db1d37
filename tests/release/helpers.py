"""Running autotune as a user does, and reading its files without importing its modules."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import optuna

HERE = Path(__file__).parent
ARCHIVE = HERE / "project.tar.xz"
SNAPSHOT = HERE / "interface.json"
# Where the project was when the release worked in it. Its studies hold paths under this one.
ORIGIN = "/srv/project"
COMMAND = [sys.executable, "-m", "autotune"]
# Each study with a bundle, and the folder of its model and feeds.
BUNDLES = {"finished": "lookup", "quantized": "mlp", "kernel": "cnn", "padding": "encoder"}


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def run(*words, answers=""):
    command = [*COMMAND, *map(str, words)]
    done = subprocess.run(command, input=answers, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def start(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, words)], text=True, **pipes)


def installed_interface():
    return json.loads(subprocess.check_output([sys.executable, HERE / "interface.py"]))


def run_json(command, *words, answers=""):
    """Run a command with --json, and require every key that the release printed."""
    document = json.loads(run(*command.split(), *words, "--json", answers=answers))
    return with_released_keys(command, document)


def with_released_keys(command, result):
    """Require a command's released keys of a JSON document, or as attributes of an object."""
    assert list(_missing_keys(read_json(SNAPSHOT)["json"][command], result, command)) == []
    return result


def _missing_keys(keys, value, path):
    if isinstance(value, list | tuple):
        for item in value:
            yield from _missing_keys(keys, item, path)
    elif value is not None:
        is_document = isinstance(value, dict)
        for key, inner in keys.items():
            if not (key in value if is_document else hasattr(value, key)):
                yield f"{path}.{key}"
            else:
                item = value[key] if is_document else getattr(value, key)
                yield from _missing_keys(inner, item, f"{path}.{key}")


def optuna_study(folder, name="autotune"):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder}/study.db")


def study_names(folder):
    with closing(sqlite3.connect(f"{folder}/study.db")) as database:
        rows = database.execute("SELECT study_name FROM studies ORDER BY study_id")
        return [name for (name,) in rows if "/" not in name]  # Those are of timed layers.
