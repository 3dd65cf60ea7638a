"""A trained project is copied, moved and touched, and then a file of it is replaced in disguise."""

from __future__ import annotations

import os
import shutil
import subprocess

from stress.case import FILES, STEPS, Case, air, command, require, status

WAYS = (["mv"], ["cp", "-a"], ["cp", "-r"])


def main(case: Case) -> str:
    home, log = case.folder / "moving", case.folder / "moved.log"
    project = Case.create(home / "first")
    project.run(_cache(project))
    for number, way in enumerate(WAYS):
        before, project = project, Case(home / f"place {number}")
        subprocess.run([*way, before.folder, project.folder], check=True)
        shutil.rmtree(before.folder, ignore_errors=True)
        require(status(command(log, "gc", project.catalog, "--delete")) == 0, f"gc succeeds:\n{log.read_text()}")
        _check_cached(case, project, f"after {' '.join(way)}")
    for file in project.folder.glob("source/*"):
        file.touch()
    _check_cached(case, project, "after touch")

    last = project.folder / f"source/air_{FILES - 1}.nc"
    original, data = last.stat(), air(range((FILES - 1) * STEPS, FILES * STEPS))
    data.air.values[-1, -1, -1] = 0
    data.to_netcdf(last)
    os.utime(last, ns=(original.st_atime_ns, original.st_mtime_ns))
    require(last.stat().st_size == original.st_size, "the replacement has the same size")
    stages = project.run(_cache(project)).stages
    require(stages["raw"].open().air[-1, -1, -1] == 0, "one value that changed under the same size and time is noticed")
    require(
        (stages["model"].status, stages["scores"].status) == ("cached", "ran"), "a test row changes only the scores"
    )
    return "cached after mv, cp -a, cp -r and touch; one value changed in disguise was noticed"


def _cache(project: Case) -> str:
    return str(project.folder / ".pipeline")


def _check_cached(case: Case, project: Case, when: str) -> None:
    result = project.run(_cache(project))
    require(all(stage.status != "ran" for stage in result.stages.values()), f"nothing runs again {when}")
    case.check_result(_cache(project), result)
