"""The loader's core. Python decides what to move and writes that down as tables; the core moves the bytes."""

import functools
import importlib
import warnings
from types import ModuleType

_VERSION = 3  # as in module.c; both are raised when the functions' arguments change


@functools.cache
def engine() -> ModuleType:
    """The module whose `select`, `decode` and `gather` carry out the tables: compiled, or else interpreted."""
    try:
        compiled = importlib.import_module("pipeline.core._compiled")
        if getattr(compiled, "VERSION", None) != _VERSION:
            raise ImportError(f"{compiled.__file__} is from older C code, and must be compiled again")
        return compiled
    except ImportError as error:
        warnings.warn(
            f"chunkline's compiled core is missing ({error}), so data are read several times more slowly; "
            "install a C compiler and Python's headers, and then chunkline again",
            stacklevel=1,
        )
        return importlib.import_module("pipeline.core.interpreter")
