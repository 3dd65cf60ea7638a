"""A disk that fills up: a small tmpfs, in a mount namespace of its own, that grows a little after each failure."""

from __future__ import annotations

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from stress.case import PATIENCE, Case, command, require, status

_STEP_KB, _MOST_KB = 72, 20_000
_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def _fill(case: Case) -> str:
    (disk := case.folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "small", disk], check=True)
    cache, log, failed = str(disk / "cache"), case.folder / "disk.log", Counter[str]()
    for size in range(4, _MOST_KB, _STEP_KB):
        subprocess.run(["mount", "-o", f"remount,size={size}k", "small", disk], check=True)
        code, said = status(command(log, "run", case.catalog, "--cache", cache)), log.read_text()
        if code == 0:
            break
        require(code == 1 and "the disk is full" in said and "Traceback" not in said, f"the cause is named:\n{said}")
        failed[found[1] if (found := re.search(r"stage '(\w+)'", said)) else "the start"] += 1
        case.check_stores(cache)
    case.check_finished(cache)
    return f"{failed.total()} runs met a full disk ({', '.join(f'{n} in {stage}' for stage, n in failed.items())})"


def main(case: Case) -> str:
    try:
        subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "not run: it needs Linux's `unshare`, with user namespaces allowed"
    arguments = [*_UNSHARE, sys.executable, "-m", "stress.disk", case.folder]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=3 * PATIENCE)
    require(done.returncode == 0, done.stderr)
    return done.stdout.strip()


if __name__ == "__main__":
    print(_fill(Case(Path(sys.argv[1]))))
