"""Reading a JSON file that a person may have edited."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

from autotune.documents import MAX_DEPTH, read_limited
from autotune.errors import InputError

# No path can hold a null, and no file can hold half of a surrogate pair.
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


def read_json(path: Path) -> dict[str, Any]:
    """Read one object, in any of the encodings that editors and shells write."""
    data = read_limited(path, "a configuration file")
    try:
        document = json.loads(data, object_pairs_hook=tuple)
        if not isinstance(document, tuple):
            raise InputError("the file must hold one JSON object, {...}.")
        return dict(_plain(document, "", 0))
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}.{_hint(error)}") from None
    except ValueError:
        raise InputError(f"{path} holds a number with too many digits.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None


def _hint(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if not error.doc.strip():
        return " The file is empty."
    if rest.startswith(("//", "/*", "#")):
        return " JSON has no comments."
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return " Remove the comma before it."
    return " In a path, write / or \\\\ for each \\." if "escape" in error.msg else ""


def _plain(value: Any, where: str, depth: int) -> Any:
    """Turn pairs into tables. The parser alone would keep the last of two equal keys."""
    if depth > MAX_DEPTH:
        raise InputError(f"'{where:.60}' is nested too deeply (over {MAX_DEPTH} levels).")
    if isinstance(value, tuple):
        table = {}
        for key, item in value:
            _plain(key, where, depth)
            field = f"{where}.{key}" if where else key
            if key in table:
                raise InputError(f"'{field}' is given twice. Keep one.")
            table[key] = _plain(item, field, depth + 1)
        return table
    if isinstance(value, list):
        return [_plain(item, f"{where}.{i}", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"'{where}' is not a finite number.")
    if isinstance(value, str) and _UNWRITABLE.search(value):
        raise InputError(f"'{where}' holds {value!a:.60}, which is not text.")
    return value
