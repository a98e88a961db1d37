"""Starting the worker through a user's command, such as `ssh board python3`.

ssh passes its arguments through a shell and a local Python does not, so no code can go on the
command line. Instead the interpreter starts in interactive mode, in which it runs a line of its
standard input without waiting for the end, and that line holds the worker.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from autotune.errors import InputError

# The worker's modules, each after those that it imports.
_MODULES = ("protocol", "host", "session", "worker_cache", "worker")
# The first reply says that the interpreter has stopped reading ahead.
_BOOTSTRAP = """
import os, sys, traceback, types
os.write(1, b'\\n{{"header": {{}}, "arrays": {{}}}}\\n')
os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path[:] = filter(None, sys.path)
try:
    if sys.version_info < (3, 10):
        raise RuntimeError("the worker needs Python 3.10 or later")
    package = sys.modules["autotune.measure"] = types.ModuleType("autotune.measure")
    sys.modules["autotune"] = types.ModuleType("autotune")
    for name, source in {sources!a}.items():
        module = sys.modules["autotune.measure." + name] = types.ModuleType(name)
        exec(compile(source, name, "exec"), vars(module))
        setattr(package, name, module)
    for name in [name for name in sys.modules if name.partition(".")[0] == "autotune"]:
        del sys.modules[name]  # An evaluator may import the real package.
    package.worker.main()
except BaseException:
    sys.stderr.write("\\n\\n" + traceback.format_exc().splitlines()[-1] + "\\n")
    sys.stderr.flush()
os._exit(3)
"""


def runner_command(runner: str) -> list[str]:
    """Give the words of the command that starts the runner's Python."""
    try:
        words = shlex.split(runner, posix=os.name != "nt")
    except ValueError as error:
        raise InputError(f"The runner `{runner}` cannot be read: {error}.") from None
    return [*(word.strip('"') if os.name == "nt" else word for word in words), "-iq"]


def bootstrap() -> bytes:
    """Give the line that turns that Python into a worker."""
    sources = {n: Path(__file__).with_name(f"{n}.py").read_text("utf-8") for n in _MODULES}
    return f"exec({_BOOTSTRAP.format(sources=sources)!a})\n".encode()
