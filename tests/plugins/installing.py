"""Installing plugins as pip does: a package beside its dist-info, in a folder on PYTHONPATH."""

import shutil
from pathlib import Path

from tests.nets import Net, tensor


def install(site, name="acme", version="1.0", source=None):
    """Install the package acme, or under another name a module with this source."""
    uninstall(site, name)
    info = site / f"{name}_plugin-{version}.dist-info"
    info.mkdir(parents=True)
    metadata = f"Metadata-Version: 2.1\nName: {name}-plugin\nVersion: {version}\n"
    (info / "METADATA").write_text(metadata)
    (info / "entry_points.txt").write_text(f"[autotune.plugins]\n{name} = {name}:plugin\n")
    if source is None:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(__file__).with_name("acme"), site / name, ignore=ignored)
    else:
        (site / name).mkdir()
        (site / name / "__init__.py").write_text(f"from autotune.plugins import *\n{source}\n")


def uninstall(site, name="acme"):
    for folder in site.glob(f"{name}*"):
        shutil.rmtree(folder)


def edit(site, file, old, new):
    """Change a file of the installed acme."""
    path = site / "acme" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def power_model(power=5):
    """Give a model with a site for acme's rewrite and one for its kernel, and a feed."""
    net = Net()
    product = net.op("MatMul", "x", net.const(net.normal(8, 64)))
    net.op("Pow", net.op("Sigmoid", product), net.const(power), out="y")
    model = net.model([tensor("x", [512, 8])], [tensor("y", [512, 64])])
    return model, [{"x": net.normal(512, 8)}]
