"""The load.py of a bundle."""

from __future__ import annotations

import inspect

from autotune.builder.cache import CHAMPION
from autotune.bundle.contents import NATIVE_FOLDER, SESSION
from autotune.measure import session

_HEAD = '''"""Load the tuned model. This needs onnxruntime only.

from load import load
outputs = load().run(None, feed)

On a GPU it was timed through bound buffers: `outputs = load_bound()(feed)`.
"""
'''
_TAIL = f'''

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
HERE = Path(__file__).resolve().parent
PLAN = json.loads((HERE / "{SESSION}").read_text("utf-8"))
PLAN["libraries"] = [str(HERE / name) for name in PLAN["libraries"]]


def load() -> Any:
    """Return the champion's InferenceSession, with the settings that it was measured with.

    It raises RuntimeError if the provider does not start.
    """
    return open_session(str(HERE / "{CHAMPION}"), {{plan}})


def load_bound() -> Callable[[dict[str, Any]], list[Any]]:
    """Return the function that was timed, from a feed to its outputs."""
    return bind(load(), PLAN)
'''
_NATIVE = f'''

def usable(library: str) -> bool:
    """Tell whether a library runs here. The champion can do without its native kernels."""
    import ctypes
    import warnings

    if Path(library).parent != HERE / "{NATIVE_FOLDER}":
        return True
    try:
        supported = ctypes.CDLL(library).autotune_supported()
        problem = "" if supported else "this processor lacks their instructions"
    except OSError as error:
        problem = str(error)
    if problem:
        warnings.warn(
            f"The native kernels cannot be used ({{problem}}), so the model runs its standard "
            "operators, without their gain.",
            stacklevel=3,
        )
    return not problem
'''


def loader_source(*, native: bool = False) -> str:
    """Wrap the worker's own functions, so that users open the very session that was timed."""
    code = inspect.getsource(session).partition("\n")[2]  # All but its docstring.
    plan = 'PLAN | {"libraries": [*filter(usable, PLAN["libraries"])]}' if native else "PLAN"
    return _HEAD + code + _NATIVE * native + _TAIL.format(plan=plan)
