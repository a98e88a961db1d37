"""Measure how the tuner's own costs grow: with weights, nodes, feeds and trials.

Usage: python benchmarks/scale.py SCRATCH [large] [nodes] [feeds] [trials] [--storage URL]

Each part prints lines of JSON. `large` needs about 12 GB of disk and as much memory.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import psutil
from onnx import TensorProto, helper

from autotune.measure.clock import Clock
from autotune.measure.paired import Pair
from autotune.objective.metrics import Footprint, Reading
from autotune.space.knob import Knob, RuntimeSetting
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.membership import Membership
from autotune.store.ranking import best_trial
from autotune.store.records import Result
from autotune.store.store import Store
from autotune.study.search.proposer import Proposer

PARTS = ("large", "nodes", "feeds", "trials")
TRIALS = 1000
LAST = 60


def write_model(folder: Path, layers: int, width: int, feeds: int = 8) -> Path:
    """Write dense layers whose weights are external, one at a time, and their feeds."""
    (folder / "inputs").mkdir(parents=True)
    rng, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            for name, shape in ((f"w{layer}", (width, width)), (f"b{layer}", (width,))):
                values = (rng.random(shape, np.float32) - 0.5) * np.float32(2.5 / width**0.5)
                weight = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape)
                weight.data_location = TensorProto.EXTERNAL
                where = {"location": "weights.bin", "offset": file.tell(), "length": values.nbytes}
                for key, value in where.items():
                    weight.external_data.add(key=key, value=str(value))
                values.tofile(file)
                weights.append(weight)
            nodes += [
                helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"p{layer}"]),
                helper.make_node("Add", [f"p{layer}", f"b{layer}"], [f"s{layer}"]),
                helper.make_node("Tanh", [f"s{layer}"], [f"x{layer + 1}"]),
            ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", 4, width])
        for n in (0, layers)
    )
    graph = helper.make_graph(nodes, "dense", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    for index in range(feeds):
        np.savez(folder / "inputs" / f"{index}.npz", x0=rng.random((1, 4, width), np.float32))
    return folder


def tune(folder: Path, *words: str, **known: object) -> None:
    """Run a study from an empty cache, and print its time and peaks."""
    command = [sys.executable, "-m", "autotune", "tune", "model.onnx", "--inputs", "inputs"]
    command += ["--out", "study", "--threads", "1", "--json", *words]
    environment = os.environ | {"AUTOTUNE_CACHE_DIR": str(folder / "cache")}
    start, peaks = time.monotonic(), dict.fromkeys(("parent_mb", "all_mb", "folder_mb"), 0)
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as study:
        parent = psutil.Process(study.pid)
        while study.poll() is None:
            with suppress(psutil.Error, OSError):
                own = parent.memory_info().rss
                every = own + sum(child.memory_info().rss for child in parent.children())
                disk = sum(path.stat().st_size for path in (folder / "study").rglob("*"))
                for name, amount in zip(peaks, (own, every, disk), strict=True):
                    peaks[name] = max(peaks[name], round(amount / 1e6))
            time.sleep(0.1)
    seconds = round(time.monotonic() - start, 1)
    report = json.loads((folder / "study" / "bundle" / "report.json").read_text("utf-8"))
    outcome = {name: report[name] for name in ("verdict", "speedup", "trials")}
    print(json.dumps(known | {"seconds": seconds} | peaks | outcome), flush=True)
    shutil.rmtree(folder)


def trials(folder: Path, storage: str | None) -> None:
    """Time all that a search does between two trials, once it has a thousand."""
    names = [f"knob{number}" for number in range(30)]
    knobs = tuple(
        Knob(name=name, type="bool", default=False, action=RuntimeSetting("config", name))
        for name in names
    )
    space, rng = Space(knobs, {}, {}, {}), random.Random(0)
    sampler, seconds = Proposer(space, {}, {}, [], seed=0), []
    times = tuple(rng.random() for _ in range(16))
    readings = (Reading((Pair("x=1x4", times, times),) * 16, Footprint(), Footprint(), ()),)
    folder.mkdir(parents=True)
    Store.create(folder, Spec.parse({"model": folder / "model.onnx", "storage": storage}))
    with Store.open(folder, storage) as store, (membership := Membership(store)).joined(folder):
        for number in range(TRIALS):
            start = time.perf_counter()
            recipe, values = space.recipe({n: rng.random() < 0.3 for n in names}, {}), {}
            if number >= TRIALS - LAST - 1:
                membership.release_abandoned()
                best_trial(so_far := store.trials())
                membership.open(60)
                membership.others()
                proposal = sampler.propose(so_far, Clock())
                assert proposal is not None
                recipe, values = proposal.recipe, proposal.params
                membership.building(recipe.key)
            record = partial(
                store.claim, recipe, "tpe", values, sampler.distributions, membership.name
            )
            claim = membership.claim(recipe, recipe.key, None, record) if values else record()
            result = Result("measured", fingerprint=recipe.key, readings=readings)
            store.finish(claim or 0, result, [1.1 - rng.random() * len(recipe.knobs) / 30])
            membership.building("")
            seconds.append(time.perf_counter() - start)
    last = seconds[-LAST:]
    figures = {"mean_seconds": statistics.fmean(last), "most_seconds": max(last)}
    print(json.dumps({"trials": TRIALS} | {name: round(s, 3) for name, s in figures.items()}))
    shutil.rmtree(folder)


def main() -> None:
    """Run the parts named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description="Measure how the tuner's own costs grow.")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--storage", metavar="URL")
    args = parser.parse_args()
    parts, folder = args.parts or PARTS, args.scratch.absolute() / "scale"
    one_build = "--trials", "1", "--quality", "close", "--objective", "size", "--budget", "30m"
    if "large" in parts:
        tune(write_model(folder, 38, 4096), "--budget", "10m", weights="2.55 GB")
    for layers in (100, 1000) if "nodes" in parts else ():
        tune(write_model(folder, layers, 64), *one_build, nodes=3 * layers)
    for feeds in (25, 250) if "feeds" in parts else ():
        tune(write_model(folder, 8, 1024, feeds), *one_build, feeds=feeds)
    if "trials" in parts:
        trials(folder, args.storage)


if __name__ == "__main__":
    main()
