"""Optional packages: import one, or say how to install it."""

import importlib
import importlib.util
from types import ModuleType

from gapless._core.errors import MissingExtra


def install_command(extra: str) -> str:
    return f'pip install "gapless[{extra}]"'


def installed(package: str) -> bool:
    """Tell whether `package` could be imported, without importing it."""
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False


def require(module: str, extra: str, purpose: str, alternative: str = "") -> ModuleType:
    """Import `module`. If that fails, the error says that `purpose` needs `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Run: {install_command(extra)}{alternative}"
        ) from error
