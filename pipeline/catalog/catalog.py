"""`Catalog`: a YAML file as named stages."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from pipeline.catalog import sweep, variables
from pipeline.catalog import tree as trees
from pipeline.catalog.convert import Converter, Invalid, StageNames
from pipeline.catalog.tree import Scalar, Table, Tree
from pipeline.errors import CatalogError, ConfigError, Location, suggest
from pipeline.graph.component import Url
from pipeline.graph.stage import Origin, Settings, Stage, announce_labels, named_inputs, unswept
from pipeline.storage import urls

_TEXT_OPTIONS = {"key", "secret", "token", "password", "username", "profile"}


class _Compute(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    scheduler: str | None = None
    workers: PositiveInt | None = None
    slurm: dict[str, Any] | None = None


class Sections(BaseModel):
    """What a catalog holds besides vars and stages."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    cache: Url | None = None
    compute: _Compute | None = None
    storage: dict[str, dict[str, Any]] | None = None


class Catalog(Mapping[str, Stage]):
    """Stages by name, each after its inputs."""

    def __init__(self, stages: Mapping[str, Stage], settings: Settings) -> None:
        self._stages = dict(stages)
        self.settings = settings

    @classmethod
    def load(cls, path: str | os.PathLike[str], set: Mapping[str, Any] | None = None) -> Catalog:
        """Read a catalog. `set` does what `--set` does: `{"data": "./ncep", "stages.model.epochs": 1}`.

        Raises `CatalogError` with every mistake that it finds. No data is read.
        """
        file = Path(path)
        try:
            with file.open("rb") as stream:
                source = stream.read(trees.MOST_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read the catalog {file}: {error.strerror}", hint="check the path") from error
        problems: list[ConfigError] = []
        try:
            catalog = _read(source, file, set or {}, problems)
        except ConfigError as error:
            problems.append(error)
        if problems:
            unique = {str(problem): problem for problem in problems}.values()
            ordered = sorted(unique, key=lambda problem: (problem.at and problem.at.line) or 0)
            raise CatalogError(ordered) from next((p.__cause__ for p in ordered if p.__cause__), None)
        return catalog

    def select(self, name: str) -> list[Stage]:
        """The stage of this name, or the variants that a sweep made of it: all, or those of `model[seed=0]`."""
        if name in self:
            return [self[name]]
        reference = sweep.Reference.of(name)
        stages = [stage for key, stage in self.items() if unswept(key) == reference.stage]
        if not stages:
            raise ConfigError(f"the catalog has no stage '{name}'", hint=suggest(name, self, "stages"))
        choices = [dict(stage._origin.choice) if stage._origin else {} for stage in stages]
        return [stages[number] for number, _ in reference.matches(choices)]

    def targets(self, names: Sequence[str] = ()) -> list[Stage]:
        """The stages of these names, with their variants; without names, those that no other consumes."""
        if names:
            return [stage for name in names for stage in self.select(name)]
        consumed = {id(source) for stage in self.values() for source in named_inputs(stage)}
        return [stage for stage in self.values() if id(stage) not in consumed]

    def __getitem__(self, name: str) -> Stage:
        if name not in self._stages:
            raise KeyError(f"the catalog has no stage '{name}'; {suggest(name, self, 'stages')}")
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)


def _read(source: bytes, file: Path, overrides: Mapping[str, Any], problems: list[ConfigError]) -> Catalog:
    folder = Path(os.path.abspath(file)).parent
    root = trees.parse(source, Location(str(file), 1), folder, problems)
    if not isinstance(root, Table):
        raise ConfigError("a catalog is a mapping with `stages:` in it", at=root.at)
    root = variables.override(root, overrides, problems)
    for key in root.entries:
        if key not in variables.SECTIONS and not key.startswith("x-"):
            hint = suggest(key, variables.SECTIONS, "sections") + "; a name that starts with x- is free for anchors"
            if isinstance(entry := root.entries[key], Table) and "use" in entry.entries:
                hint = "it looks like a stage, so indent it under `stages`"
            problems.append(ConfigError(f"a catalog has no section '{key}'", hint=hint, at=root.lines[key]))
    substitution = variables.Substitution(_section(root, "vars").entries, problems)
    stages = _section(root, "stages")
    entries = {name: substitution.resolve(entry) for name, entry in stages.entries.items()}
    others = root.without(*(key for key in root.entries if key not in Sections.model_fields))
    others = _defer_idle_storage(others, [tree for tree in entries.values() if tree], _section(root, "vars"))
    settings = _settings(substitution.resolve(others), file, folder, problems)
    if not stages.entries:
        raise ConfigError("the catalog has no stages", hint="add `stages:` with an entry for each", at=stages.at)
    builder = _Builder(entries, stages.lines, folder, settings, problems)
    for name in entries:
        builder.build(name)
    announce_labels(list(builder.stages.values()))
    return Catalog(builder.stages, settings)


def _defer_idle_storage(sections: Table, stages: list[Tree], vars: Table) -> Table:
    """Options that cannot be resolved are no mistake under a prefix that nothing uses: a local run needs no keys.

    `--cache` may yet point there, so they are replaced by the complaint, which `Storage` raises on first use.
    """
    storage = sections.entries.get("storage")
    if not isinstance(storage, Table):
        return sections
    problems: list[ConfigError] = []
    quiet = variables.Substitution(vars.entries, problems)
    cache = quiet.resolve(sections.entries["cache"]) if "cache" in sections.entries else None
    texts = [text for tree in [*stages, *([cache] if cache else [])] for text in trees.texts(tree)]
    for prefix, options in storage.entries.items():
        idle = "://" in prefix and "${" not in prefix and not any(prefix.rstrip("/") in text for text in texts)
        if idle and quiet.resolve(options) is None:
            message = f"{problems[-1].at}: {problems[-1].message}".replace("${", "{")
            complaint = Scalar(message, True, options.at, Path())
            storage = storage.with_entry(prefix, Table({}, {}, options.at).with_entry("unresolved", complaint))
    return sections.with_entry("storage", storage)


def _section(root: Table, name: str) -> Table:
    section = root.entries.get(name)
    if section is None or (isinstance(section, Scalar) and section.is_null):
        return Table({}, {}, root.at)
    if not isinstance(section, Table):
        raise ConfigError(
            f"`{name}` maps names to values",
            hint="write `name: ...` on each line, without dashes",
            at=section.at,
        )
    return section


def _settings(tree: Tree | None, file: Path, folder: Path, problems: list[ConfigError]) -> Settings:
    if not isinstance(tree, Table):
        return Settings()
    try:
        sections = Converter(folder, problems).model(Sections, tree, "", "the catalog")
    except Invalid:
        return Settings()
    storage = {}
    for prefix, options in (sections.storage or {}).items():
        written = _section(_section(tree, "storage"), prefix).entries
        # A key of digits is still text.
        text = {
            name: v.text
            for name, v in written.items()
            if name in _TEXT_OPTIONS and isinstance(v, Scalar) and not v.is_null
        }
        storage[urls.absolute(prefix, folder)] = {**options, **text}
    compute = sections.compute or _Compute()
    cache = sections.cache or str(folder / ".pipeline")
    return Settings(file.name, cache, storage, compute.scheduler, compute.workers, compute.slurm or {}, str(folder))


class _Unbuilt(Exception):
    """An entry names one that is written further down."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Builder:
    """Builds entries in the order of their dependencies, fanning out sweeps."""

    def __init__(
        self,
        entries: Mapping[str, Tree | None],
        lines: Mapping[str, Location],
        folder: Path,
        settings: Settings,
        problems: list[ConfigError],
    ) -> None:
        self._entries, self._lines, self._folder = entries, lines, folder
        self._settings, self._problems = settings, problems
        self._variants: dict[str, list[tuple[sweep.Choice, Stage]]] = {}
        self._open: list[str] = []
        self.stages: dict[str, Stage] = {}

    def build(self, name: str) -> None:
        """An entry, and first those that it needs. If it or one of those has a problem, it gets no variants."""
        self._open = [] if name in self._variants else [name]
        while self._open:
            name, known = self._open[-1], len(self._problems)
            try:
                self._variants[name] = self._fan_out(name)
            except _Unbuilt as needed:  # this entry is tried again after that one, so a long chain needs no recursion
                del self._problems[known:]
                self._open.append(needed.name)
                continue
            except Invalid:
                self._variants[name] = []
            except ConfigError as error:
                self._variants[name] = []
                self._problems.append(error)
            for problem in self._problems[known:]:
                problem.stage = problem.stage or name
            self._open.pop()

    def _fan_out(self, name: str) -> list[tuple[sweep.Choice, Stage]]:
        entry = self._entries[name]
        if entry is None:
            raise Invalid
        if not isinstance(entry, Table):
            raise ConfigError("a stage is a mapping", hint=f"write {name}: {{use: ..., ...}}", at=entry.at)
        built = []
        for swept, variant in sweep.variants(name, entry):
            # Which fields name stages shows only as they are converted, so the first pass finds the inputs.
            inputs = _Inputs(self, name, None)
            first = self._convert(variant, inputs)
            for choice in sweep.combine(swept, [inputs.options[text] for text in sorted(inputs.options)]):
                stage, lines = first if choice == swept else self._convert(variant, _Inputs(self, name, choice))
                label = sweep.variant_name(name, choice)
                stage._origin = Origin(label, {**lines, "": self._lines[name]}, self._settings, choice)
                self.stages[label] = stage
                built.append((choice, stage))
                if len(built) > sweep.MOST_VARIANTS:
                    raise ConfigError(f"sweeps make over {sweep.MOST_VARIANTS} variants of it", at=entry.at)
        return built

    def _convert(self, entry: Table, names: StageNames) -> tuple[Stage, dict[str, Location]]:
        converter = Converter(self._folder, self._problems, names)
        return converter.component(Stage, entry), converter.lines

    def reference(self, text: str) -> sweep.Reference | None:
        """What a text refers to, or None if it names no entry."""
        reference = sweep.Reference(text, text) if text in self._entries else sweep.Reference.of(text)
        return reference if reference.stage in self._entries else None

    def variants(self, written: Scalar, consumer: str) -> list[tuple[sweep.Choice, Stage]]:
        """The variants that a reference names, each with the part of its choice that the reference leaves open."""
        try:
            if (reference := self.reference(written.text)) is None:
                hint = suggest(written.text, set(self._entries) - {consumer}, "stages")
                raise ConfigError(f"there is no stage '{written.text}'", hint=hint)
            if (source := reference.stage) in self._open:
                circle = " -> ".join([*self._open[self._open.index(source) :], source])
                hint = "point one of these inputs at an earlier stage"
                raise ConfigError(f"the inputs form a cycle: {circle}", hint=hint)
            if source not in self._variants:
                raise _Unbuilt(source)
            if not (built := self._variants[source]):
                raise Invalid
            return [(left, built[number][1]) for number, left in reference.matches([choice for choice, _ in built])]
        except ConfigError as error:
            error.at = written.at
            self._problems.append(error)
            raise Invalid from error


class _Inputs(StageNames):
    """The stages that one variant of an entry refers to. Without a `choice`, it takes the first that is left open."""

    def __init__(self, builder: _Builder, consumer: str, choice: sweep.Choice | None) -> None:
        self._builder, self._consumer, self._choice = builder, consumer, choice
        self.options: dict[str, list[sweep.Choice]] = {}
        """For each reference, the choices that it leaves open."""

    def has(self, name: Scalar) -> bool:
        reference = self._builder.reference(name.text)
        return reference is not None and reference.stage != self._consumer

    def gathers(self, name: Scalar) -> bool:
        reference = self._builder.reference(name.text)
        return reference is not None and reference.gathers

    def stages(self, name: Scalar, alone_in_list: bool = False) -> list[Stage]:
        variants = self._builder.variants(name, self._consumer)
        options = self.options[name.text] = list({tuple(left.items()): left for left, _ in variants}.values())
        if alone_in_list and options[1:] and self._choice is None and "[" not in name.text:
            warnings.warn(
                f"{name.at}: '{self._consumer}' runs once for each of the {len(options)} variants of '{name.text}'; "
                f'to give it all of them at once, write "{name.text}[*]"',
                stacklevel=1,
            )
        choice = options[0] if self._choice is None else self._choice
        return [stage for left, stage in variants if sweep.agrees(left, choice)]
