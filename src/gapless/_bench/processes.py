"""New Python processes, for what a process can show only once: its start, its peak, its cores."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gapless._core.errors import Error

_PATIENCE = 300  # seconds


def run_python(*arguments: str | Path) -> str:
    """Return what Python prints when it is run with these arguments."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, check=False)
    if done.returncode:
        raise Error(f"a process of this case ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def in_a_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of a module. Its arguments and its result travel as JSON."""
    code = f"import json, sys; from {function.__module__} import {function.__name__} as f; "
    code += "print(json.dumps(f(*json.loads(sys.argv[1]))))"
    return json.loads(run_python("-P", "-c", code, json.dumps(arguments)))
