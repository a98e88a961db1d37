import os
import sys

import pytest

from autotune.kernels.schema import schemas
from autotune.plugins.discovery import installed
from autotune.targets.profile import profiles, target_catalogs
from tests.plugins.installing import install


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder with the plugin acme, which commands see, and a cache of their own."""
    install(folder := tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def reload(site, monkeypatch):
    """Let this process see the folder too. Calling it forgets what was discovered."""

    def forget():
        for cached in (installed, profiles, target_catalogs, schemas):
            cached.cache_clear()
        for name in ("acme", "other"):
            sys.modules.pop(name, None)
        monkeypatch.syspath_prepend(site)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    forget()
    yield forget
    forget()
