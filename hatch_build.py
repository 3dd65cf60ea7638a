"""Compiles the loader's core when a wheel is built. Where that fails, the wheel is made without it."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CORE = Path(__file__).parent / "pipeline/core"
MODULE = "_compiled.abi3.so"
BLOSC2 = "blosc2>=4.18,<4.19; sys_platform in 'linux darwin' and platform_machine in 'x86_64 aarch64 arm64'"
"""Its wheels hold c-blosc2, which the core links. Where there is no such wheel, the core is left out."""


def run_compiler(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-isystem", sysconfig.get_path("include"), *arguments], check=True)


def compile_core(target: Path, flags: Sequence[str] = ()) -> None:
    """Raises OSError without a compiler or c-blosc2, and CalledProcessError if the compiler fails."""
    found = importlib.util.find_spec("blosc2")
    if not found or not found.origin:
        raise FileNotFoundError("the blosc2 package, which holds c-blosc2, is not installed")
    blosc = Path(found.origin).parent
    if sys.platform == "darwin":
        linking = ["-bundle", "-undefined", "dynamic_lookup", "-Wl,-exported_symbol,_PyInit__compiled"]
    else:
        linking = ["-shared", "-Wl,--exclude-libs,ALL", "-Wl,-z,noexecstack", "-ldl", "-lm"]
    run_compiler(
        *["-std=gnu11", "-O3", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"],
        *["-isystem", blosc / "include"],
        *flags,
        *sorted(CORE.glob("*.c")),
        blosc / "lib/libblosc2.a",
        *linking,
        *["-o", target],
    )


class CoreHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """Without a compiler blosc2 is of no use, and on a new Python its own dependencies cannot even be installed."""
        try:
            run_compiler("-fsyntax-only", "-include", "Python.h", "-x", "c", os.devnull)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"there is no C compiler, or Python's headers are missing: {error}")
            return []
        return [BLOSC2]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        (CORE / MODULE).unlink(missing_ok=True)  # a process that has loaded it keeps the old file
        try:
            compile_core(CORE / MODULE)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"chunkline's core was not compiled, so the loader will be slower: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"cp311-abi3-{platform}"}
        build_data["artifacts"].append(f"/pipeline/core/{MODULE}")
