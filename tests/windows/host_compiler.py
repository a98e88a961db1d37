"""Stands in for `python -m ziglang` under Wine 8, which lacks the file locks that zig.exe takes.

It runs the same command with Linux's build of the compiler. Wine starts a Linux program and cannot
wait for it, so a shell leaves the exit status in a file.
"""

import _winapi
import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def on_linux(path):
    translate = ctypes.CDLL("kernel32").wine_get_unix_file_name
    translate.argtypes, translate.restype = [ctypes.c_wchar_p], ctypes.c_char_p
    return translate(str(path)).decode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        caches = [f"{key}={on_linux(value)}" for key, value in os.environ.items() if "ZIG_" in key]
        compiler = on_linux(Path(__file__).with_name("zig"))
        command = shlex.join(["/usr/bin/env", *caches, compiler, *sys.argv[1:]])
        here, there = (shlex.quote(on_linux(folder)) for folder in (Path.cwd(), name))
        script = f"cd {here}; {command} > {there}/log 2>&1; echo $? > {there}/draft\n"
        script += f"cd /; /bin/mv {there}/draft {there}/status"
        Path(name, "run").write_bytes(script.encode())
        shell = subprocess.list2cmdline([r"Z:\bin\sh", on_linux(Path(name, "run"))])
        _winapi.CreateProcess(
            r"Z:\bin\sh", shell, None, None, False, 0, None, None, subprocess.STARTUPINFO()
        )
        while not Path(name, "status").exists():
            time.sleep(0.02)
        sys.stderr.write(Path(name, "log").read_text())
        status = int(Path(name, "status").read_text())
    sys.exit(status)
