"""A DeePMD input, and that of its modifier's dipole model, as one catalog."""

from __future__ import annotations

import contextlib
import copy
import glob
import itertools
import os
from pathlib import Path
from typing import Any

from pipeline import ConfigError, Imported, Importer, Url, urls
from stages.atoms.importing.keys import Findings, read_input
from stages.atoms.importing.model import Backend
from stages.atoms.importing.run import RunImport
from stages.atoms.tasks import Dipole

_CHARGES = ("model_charge_map", "sys_charge_map")
_LARGEST_INPUT = 1 << 24
"""In bytes. A larger file beside the input holds data, and is not parsed."""


class DeePMDInput(Importer):
    """A JSON or YAML input of DeePMD-kit, of version 0, 1, 2 or 3.

    The folder that all its systems lie in becomes the var `data`. With `ranks`, the batch and the learning
    rate are those that DeePMD has on that many workers, and stay so on any number of ranks.
    """

    dipole: Url | None = None
    """The input that the modifier's dipole model was trained from. By default it is looked for beside the input."""
    backend: Backend | None = None
    """The backend of deepmd-kit whose defaults are followed. By default TensorFlow, unless the input has keys that
    only torch takes."""

    def convert(self, file: Path) -> Imported:
        findings = Findings()
        main = RunImport(Path(os.path.abspath(file)), "", findings, self.backend)
        dipole, charges = self._modifier(main)
        runs = [main, *([dipole] if dipole else [])]
        root = _common_root([url for run in runs for own in run.systems.values() for url in own])
        for run in runs:
            run.place(root, self.data or root)
        wanted = {name for run in runs for name in run.model.reads(run.task)}
        if charges:
            wanted |= set(Dipole.labels)
        for run in runs:
            run.label((dipole or main).model.fields.get("elements", ()))
            run.ignore_all_but(wanted)
        stages = self._stages(main, dipole, charges)
        for run in runs:
            run.close()
        if findings.refused:
            lines = [f"{key}: {reason}" for key, reason in findings.refused.items()]
            lines += [f"not honoured: {key}: {reason}" for key, reason in findings.not_honoured.items()]
            message = f"no catalog stands for {file}, and none was written:" + "".join(f"\n  {line}" for line in lines)
            raise ConfigError(message, hint=f"change {', '.join(findings.refused)}, and import it again")
        notes = [*_note_of_lost_data(runs), *findings.notes]
        notes += [_note_of_backend(run) for run in runs if run.model.depends_on_backend]
        files = {name: text for run in runs for name, text in run.files.items()}
        return Imported({"data": self.data or root}, stages, findings.not_honoured, notes, files)

    def _stages(self, main: RunImport, dipole: RunImport | None, charges: dict[str, Any]) -> dict[str, dict[str, Any]]:
        stages = {"frames": main.frames()}
        if dipole:
            source = "frames" if dipole.frames() == main.frames() else "dipole_frames"
            stages |= {source: dipole.frames(), **dipole.stages(source, "dipole_", "dipole", self.ranks)}
        trained = main.stages("charged" if charges else "frames", "", "model", self.ranks)
        if charges:
            if not dipole:
                stages |= _stand_in(main, trained, charges)
            stages["charged"] = {"use": "dipole_charge", "input": "frames", "model": "dipole", **charges}
        stages |= trained
        stages["scores"] = {"use": "evaluate", "input": "model", "split": "val" if main.systems["val"] else "train"}
        stages["frozen"] = {"use": "freeze", "input": "model"}
        return stages

    def _modifier(self, main: RunImport) -> tuple[RunImport | None, dict[str, Any]]:
        """The run of the dipole model, if its input is found, and the fields of `dipole_charge`."""
        keys = main.modifier
        if not keys:
            if self.dipole:
                raise ConfigError(f"{main.file.name} has no modifier, so it needs no `dipole`", hint="leave it out")
            return None, {}
        if (kind := keys.take("type")) != "dipole_charge":
            keys.refuse("type", f"`{kind}` is not built here; the only modifier is dipole_charge")
            return None, {}
        frozen, charges = keys.typed("", "model_name"), keys.pick([*_CHARGES, "ewald_h", "ewald_beta"])
        for name in _CHARGES:
            if not isinstance(charges.get(name), list):
                keys.refuse(name, "it must be a list of charges")
                return None, {}
        file = Path(self.dipole) if self.dipole else _dipole_input(main.file.parent, Path(frozen).stem)
        if file is None:
            return None, charges
        if not _fits_dipoles(read_input(file)):
            raise ConfigError(f"{file} does not fit dipoles", hint=f"give the input that {frozen} was trained from")
        keys.findings.notes.append(
            f"{frozen} is not read: the stage `dipole` trains that model again, from {file.name}"
        )
        return RunImport(file, f"{file.name}: ", keys.findings, self.backend), charges


def _note_of_lost_data(runs: list[RunImport]) -> list[str]:
    """A note on the first local system that is not there, if any."""
    paths = [url.partition("#")[0] for run in runs for own in run.systems.values() for url in own]
    lost = [path for path in paths if urls.is_local(path) and not (os.path.exists(path) or glob.glob(path))]
    remedy = "name the folder that holds the systems with --data here, or with --set data=... when you run"
    return [f"there is no {lost[0]}: {remedy}"] if lost else []


def _note_of_backend(run: RunImport) -> str:
    other = "torch" if run.backend == "tensorflow" else "tensorflow"
    return (
        f"{run.file.name} is built as deepmd-kit builds it on {run.backend}; on {other} it is another "
        f"model, which --set backend={other} gives"
    )


def _dipole_input(folder: Path, stem: str) -> Path | None:
    """The input in a folder that fits dipoles: the only one, or else the only one named like the frozen model."""
    found = []
    for file in sorted(path for ending in ("json", "yaml", "yml") for path in folder.glob(f"*.{ending}")):
        with contextlib.suppress(ConfigError):
            if file.stat().st_size < _LARGEST_INPUT and _fits_dipoles(read_input(file)):
                found.append(file)
    choices = (found, [f for f in found if f.stem == stem], [f for f in found if f.stem.endswith(stem)])
    return next((own[0] for own in choices if len(own) == 1), None)


def _fits_dipoles(entries: Any) -> bool:
    with contextlib.suppress(KeyError, TypeError):
        return bool(entries["model"]["fitting_net"]["type"] == "dipole")
    return False


def _stand_in(main: RunImport, trained: dict[str, dict[str, Any]], charges: dict[str, Any]) -> dict[str, Any]:
    """A dipole model like the potential, for want of its own input."""
    stages = {"dipole" if name == "model" else f"dipole_{name}": copy.deepcopy(own) for name, own in trained.items()}
    for own in stages.values():
        own["input"] = "frames" if own["input"] == "charged" else f"dipole_{own['input']}"
    elements, keys = list(main.elements()[: len(charges["model_charge_map"])]), main.modifier
    if not elements:
        keys.refuse("model_name", "its input was not found; name it with --set dipole=dw.json")
    keys.drop(
        "model_name",
        "the frozen model is not read, and its input was not found, so the stage `dipole` fits the dipoles of "
        f"{', '.join(elements)} with the potential's settings; check it, or import with --set dipole=dw.json",
    )
    alike = {name: value for name, value in stages["dipole"]["model"].items() if name in ("descriptor", "fitting")}
    stages["dipole"] |= {"task": "dipole", "model": {"use": "deep_dipole", **alike, "elements": elements}}
    return stages


def _common_root(systems: list[str]) -> str:
    """The deepest folder or file that holds them all."""
    if not systems:
        return ""
    paths = [url.partition("#")[0].split("/") for url in systems]
    if len({path[0] for path in paths}) > 1 or len({path[2] for path in paths if path[0]}) > 1:
        hint = "copy them to one place, or import some and add the rest to `url` in the catalog"
        raise ConfigError("the systems lie on different stores, so no one folder holds them", hint=hint)
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return "/".join(parts[0] for parts in shared) or "/"
