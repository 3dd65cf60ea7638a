"""One input as the stages of one run."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline import PipelineError, Storage, urls
from stages.atoms.deepmd import ALWAYS_READ, DeePMD
from stages.atoms.importing import versions
from stages.atoms.importing.keys import Findings, Keys, read_input
from stages.atoms.importing.model import Backend, ModelImport, backend_of
from stages.atoms.neighbors import list_name
from stages.atoms.sampling import AUTO_BATCH, auto_batch
from stages.atoms.table import System, elements_of

_SCALES = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}
_IN_FOLDER = "checkpoints lie in the cache, and a run resumes from them by itself"
_NO_FIELD: dict[str, tuple[Any, str]] = {
    "disp_file": ("lcurve.out", "the curve is lcurve.out in the train stage's folder"),
    "save_ckpt": (None, _IN_FOLDER),
    "load_ckpt": (None, _IN_FOLDER),
    "disp_training": (True, "the curve is always written"),
    "time_training": (True, "a run always reports its time"),
    "profiling": (False, "nothing is profiled"),
    "profiling_file": (None, "nothing is profiled"),
    "enable_profiler": (False, "nothing is profiled"),
}


class RunImport:
    """Reads an input. Once `place` has said where its systems lie, `stages` gives the catalog's entries."""

    def __init__(self, file: Path, label: str, findings: Findings, backend: Backend | None) -> None:
        """`label` goes before the input's keys in messages. Without a `backend`, the input's keys tell it."""
        self.file = file
        given = read_input(file)
        entries, had_tests = versions.upgrade(given)
        self.backend = backend or backend_of(entries.get("model"))
        self._keys = keys = Keys(entries, label, findings)
        self._model, self._training = keys.section("model"), keys.section("training")
        self._data, self._held_out = (self._training.section(f"{name}_data") for name in ("training", "validation"))
        self.files: dict[str, str] = {}
        if (version := versions.version_of(given)) < 2:
            name = f"{file.stem}_v2.json"
            self.files[name] = json.dumps(entries, indent=2, default=str) + "\n"
            findings.notes.append(f"{file.name} is an input of version {version}; {name} is the same as version 2")
        if version == 0 and given.get("use_smooth") and "rcut_smth" not in given:
            findings.notes.append("without `rcut_smth`, neighbours fade from 0.5 Å here, and not at all in version 0")
        if had_tests:
            self._training.drop("numb_test", "every set is trained on; to validate, give `url` a `val` entry")
        self.systems = {"train": self._systems(self._data, needed=True), "val": self._systems(self._held_out, False)}
        """By split, as absolute paths."""
        if shared := [url for url in self.systems["val"] if any(_nested(url, own) for own in self.systems["train"])]:
            self._held_out.drop("systems", f"{', '.join(shared)} is trained on, so it is not validated on")
        self.systems["val"] = [url for url in self.systems["val"] if url not in shared]
        self._format: dict[str, Any] = {}
        if type_map := self._model.items("type_map"):
            self._format["type_map"] = type_map
        prefix = self._data.typed("set", "set_prefix")
        if prefix != "set":
            self._format["set_prefix"] = prefix
        self._held_out.expect("set_prefix", prefix, f"all systems are read with the prefix '{prefix}'")
        self.modifier = self._model.section("modifier")
        self._seed = self._training.typed(0, "seed")
        self._spelt: dict[str, str] = {}
        """How the catalog writes each system's path."""

    def place(self, root: str, moved: str) -> None:
        """The systems that the input has below `root` lie below `moved`, which the catalog calls `${data}`."""
        for split, own in self.systems.items():
            tails = [url.removeprefix(root.rstrip("/")) for url in own]
            self.systems[split] = [moved.rstrip("/") + tail for tail in tails]
            self._spelt |= {url: "${data}" + tail for url, tail in zip(self.systems[split], tails, strict=True)}

    def elements(self) -> Sequence[str]:
        """The input's type map, or else the data's."""
        return list(self._format.get("type_map") or elements_of(self._local_systems))

    @functools.cached_property
    def model(self) -> ModelImport:
        """It may look at the systems, so `place` comes first."""
        return ModelImport(self._model, self._seed, self.elements, self.backend)

    def label(self, elements: Sequence[str]) -> None:
        """Say which elements `atomic_dipole` is about, since their count may not tell."""
        if elements:
            self._format["labeled"] = list(elements)

    @functools.cached_property
    def task(self) -> dict[str, Any]:
        return self.model.task(self._keys.section("loss"))

    def ignore_all_but(self, wanted: set[str]) -> None:
        """As in DeePMD, what the input does not use is not read, and so cannot be at fault."""
        found = {name for system in self._local_systems for own in (*system.sets, system.unfit) for name in own}
        if unused := sorted(found - wanted - set(ALWAYS_READ)):
            self._format["ignore"] = unused

    def frames(self) -> dict[str, Any]:
        """The stage that fetches the systems."""
        by_split = {split: [self._spelt[url] for url in own] for split, own in self.systems.items() if own}
        url = {split: own if own[1:] else own[0] for split, own in by_split.items()}
        return {"use": "fetch", "format": {"use": "deepmd", **self._format} if self._format else "deepmd", "url": url}

    def stages(self, source: str, prefix: str, name: str, ranks: int) -> dict[str, dict[str, Any]]:
        """From the stage `source` to the train stage `name`. The names of those between start with `prefix`."""
        training, model = self._training, self.model
        stages: dict[str, dict[str, Any]] = {}
        for number, fields in enumerate(model.lists):
            stats = f"{prefix}stats_{number + 1}" if number else f"{prefix}stats"
            stages[stats] = {"use": "neighbor_stats", "input": source, **fields}
            if number:
                stages[stats]["name"] = list_name(number)
            source = stats
        stages[f"{prefix}lists"] = {"use": "neighbor_list", "input": source}
        if (steps := training.typed(0, *versions.STEPS)) < 1:
            training.refuse("numb_steps", "it must give the length of the run")
        given = self._data.take("batch_size")
        if _are_counts(given) and len(given) == len(self.systems["train"]) == 1:  # that folder may hold several
            given = given[0]
        if (frames := self._stat_frames(given)) != 10:
            model.fields["stat_frames"] = frames
        drawn = self._batches("auto" if given is None else given, ranks)
        stages[name] = {
            "use": "train",
            "input": f"{prefix}lists",
            "task": self.task,
            "model": model.fields,
            **self._rate(self._keys.section("learning_rate"), ranks),
            **drawn,
            "steps": steps,
            "seed": self._seed % 2**32,
            "log_every": training.typed(1000, "disp_freq"),
            **self._validation(drawn["batch_size"]),
            "checkpoint": {"every_steps": training.typed(1000, "save_freq"), **self._kept()},
            **self._extras(),
            **({"resources": {"ranks": ranks}} if ranks > 1 else {}),
        }
        for key, (usual, reason) in _NO_FIELD.items():
            training.expect(key, usual, reason)
        return stages

    def close(self) -> None:
        self._keys.close()

    def _systems(self, keys: Keys, needed: bool) -> list[str]:
        given = keys.take("systems")
        listed = [given] if isinstance(given, str) else given or []
        if not isinstance(listed, list) or not all(isinstance(path, str) for path in listed) or (needed and not listed):
            keys.refuse("systems", "it must be a path, or a list of them")
            return []
        # DeePMD starts at the working directory, which by custom is the input's folder.
        found = [urls.absolute(path, self.file.parent).removesuffix("#") for path in listed]
        if len(set(found)) < len(found):
            keys.drop("systems", "a system that is listed twice is read once; weigh it with the sampler's `sys_probs`")
        return list(dict.fromkeys(found))

    @functools.cached_property
    def _local_systems(self) -> list[System]:
        """The training systems; none if they cannot be read here."""
        reader = DeePMD(set_prefix=self._format.get("set_prefix", "set"))
        storage = Storage()
        readable: list[System] = []
        with contextlib.suppress(PipelineError):
            for url in filter(urls.is_local, self.systems["train"]):
                for unit in reader.units(storage, url):
                    with reader.systems(storage, unit) as systems:
                        readable += systems
            return readable
        return []

    def _stat_frames(self, batch_size: Any) -> int:
        """The frames in `data_stat_nbatch` batches of one worker. Where those differ by system, the fewest."""
        sizes = _numbers_in(batch_size)
        if not sizes and AUTO_BATCH.fullmatch(text := str(batch_size or "auto")):
            sizes = {auto_batch(text, len(system.types)) for system in self._local_systems}
        count = self._model.typed(10, "data_stat_nbatch")
        frames: int = count * min(sizes, default=1)
        if count != 10 and len(sizes) != 1:
            cause = "the systems' batches differ" if sizes else "the size of a batch is not known here"
            self._model.drop("data_stat_nbatch", f"it stands for {frames} frames of every system, since {cause}")
        return frames

    def _batches(self, given: Any, ranks: int) -> dict[str, Any]:
        """The global `batch_size` for one worker's, and the `sampler` if it has any field."""
        keys = self._data
        sampler: dict[str, Any] = {}
        style = keys.take("auto_prob", "auto_prob_style")
        probabilities = keys.take("sys_probs", "sys_weights")
        if probabilities is not None:
            sampler["sys_probs"] = probabilities
            if style not in (None, "prob_sys_size"):
                keys.drop("auto_prob", "`sys_probs` overrides it, as it does in DeePMD")
        elif style not in (None, "prob_sys_size"):
            sampler["auto_prob"] = style
        if isinstance(given, str) and not AUTO_BATCH.fullmatch(given):
            mixed = re.fullmatch(r"mixed:([1-9]\d*)", given)
            instead = "a batch has that many frames, of one system" if mixed else "`auto` is used instead"
            keys.drop("batch_size", f"'{given}' has no counterpart: {instead}")
            given = int(mixed[1]) if mixed else "auto"
        if isinstance(given, str) and ranks > 1:
            sizes = {auto_batch(given, len(system.types)) for system in self._local_systems}
            if len(sizes) == 1:
                given = sizes.pop()
            else:
                sampler["scale"] = ranks
        if _are_counts(given):
            given = [size * ranks for size in given]
        elif type(given) is int:
            given *= ranks
        return {"batch_size": given, **({"sampler": {"use": "systems", **sampler}} if sampler else {})}

    def _rate(self, keys: Keys, ranks: int) -> dict[str, Any]:
        if (kind := keys.typed("exp", "type")) != "exp":
            keys.drop("type", f"the rate decays exponentially, not by `{kind}`; change `scheduler` in the catalog")
        start = keys.typed(1e-3, "start_lr")
        stop = keys.typed(1e-8, "stop_lr")
        scaling = keys.typed("linear", "scale_by_worker")
        if keys.take("decay_rate") is not None:
            keys.drop("decay_rate", "`stop_lr` decides the decay")
        if scaling not in _SCALES:
            keys.refuse("scale_by_worker", f"it must be one of {', '.join(_SCALES)}")
        if not 0 < start < math.inf:
            keys.refuse("start_lr", "it must be above 0")
            return {}
        return {
            "optimizer": {"use": "adam", "lr": start * ranks ** _SCALES.get(scaling, 0)},
            "scheduler": {
                "use": "exponential_decay",
                "floor": stop / start,
                "decay_steps": keys.typed(5000, "decay_steps"),
            },
        }

    def _validation(self, batch_size: Any) -> Mapping[str, int]:
        """As many frames for each line of the curve as DeePMD takes."""
        keys = self._held_out
        count, given = keys.typed(1, "numb_btch", "numb_batch"), keys.take("batch_size")
        if type(given) is not int and given not in (None, "auto"):
            keys.drop("batch_size", "validation has the training's batch size")
        at_once = min(_numbers_in(batch_size), default=1)
        frames = count * (given if type(given) is int else 1)
        return {"log_validation": -(-frames // max(at_once, 1))} if self.systems["val"] else {}

    def _kept(self) -> Mapping[str, Any]:
        return {} if (count := self._training.take("max_ckpt_keep")) is None else {"keep": count}

    def _extras(self) -> Mapping[str, Any]:
        keys = self._training
        fields: dict[str, Any] = {}
        if norm := keys.take("gradient_max_norm"):
            fields["clip_norm"] = norm
        if keys.take("tensorboard"):
            folder = urls.absolute(keys.typed("log", "tensorboard_log_dir"), self.file.parent)
            fields["trackers"] = [{"use": "tensorboard", "folder": folder}]
        return fields


def _are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _numbers_in(batch_size: Any) -> set[int]:
    """The sizes that a `batch_size` gives as numbers. `auto` gives none."""
    listed = batch_size if isinstance(batch_size, list) else [batch_size]
    return set(listed) if _are_counts(listed) else set()


def _nested(a: str, b: str) -> bool:
    """Whether one of two paths lies within the other, counting the groups of an HDF5 file as folders."""
    a, b = a.replace("#/", "/"), b.replace("#/", "/")
    return urls.contains(a, b) or urls.contains(b, a)
