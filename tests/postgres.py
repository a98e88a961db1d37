"""A real PostgreSQL server of the tests' own, on loopback, which asks for a password."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.providers import need

PASSWORD = "hush-4711"


class Server:
    def __init__(self, folder):
        found = [shutil.which("pg_ctl"), *Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")]
        need(any(found) and importlib.util.find_spec("psycopg"), "PostgreSQL")
        self._programs, self._folder = Path(next(filter(None, found))).parent, folder
        # It refuses to run as root.
        self._user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._run("initdb", "-N", "-U", "tuner", "-A", "scram-sha-256", "--pwfile", "password")
        self.url = f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self._port}/postgres"

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -F"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self):
        """Stop it as a power cut would."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def _run(self, program, *words):
        command = [self._programs / program, "-D", "data", *words]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, capture_output=True)


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            with contextlib.suppress(subprocess.CalledProcessError):
                server.stop()
