"""Exports a program and its kernels as C or as a MicroPython package, and runs the C on an emulated CPU."""

import importlib
import pkgutil
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a submodule on first use, so `micro.export.folder` works after `import micro` without slowing it."""
    if name not in (module.name for module in pkgutil.iter_modules(__path__)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
