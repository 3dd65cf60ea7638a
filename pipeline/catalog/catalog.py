"""`Catalog`: a YAML file as named stages."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from pipeline.catalog import sweep, variables
from pipeline.catalog import tree as trees
from pipeline.catalog.convert import Converter, Invalid
from pipeline.catalog.tree import Scalar, Table, Tree
from pipeline.errors import CatalogError, ConfigError, Location, suggest
from pipeline.graph.component import Url
from pipeline.graph.stage import Origin, Settings, Stage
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
        """The stage of this name, or all the variants that a sweep made of it."""
        stages = [stage for key, stage in self.items() if name in (key, key.partition("[")[0])]
        if not stages:
            raise ConfigError(f"the catalog has no stage '{name}'", hint=suggest(name, self, "stages"))
        return stages

    def targets(self, names: Sequence[str] = ()) -> list[Stage]:
        """The stages of these names, with their variants; without names, those that no other consumes."""
        if names:
            return [stage for name in names for stage in self.select(name)]
        consumed = {id(source) for stage in self.values() for source in Stage.inputs(stage).values()}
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
    def no_stage(name: Scalar) -> Stage:
        raise Invalid

    if not isinstance(tree, Table):
        return Settings()
    try:
        sections = Converter(folder, problems, no_stage).model(Sections, tree, "", "the catalog")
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
    return Settings(file.name, cache, storage, compute.scheduler, compute.workers, slurm=compute.slurm or {})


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

    def build(self, name: str) -> list[tuple[sweep.Choice, Stage]]:
        """The variants of an entry; none if it, or something that it needs, has a problem."""
        if name not in self._variants:
            self._open.append(name)
            known = len(self._problems)
            try:
                self._variants[name] = self._fan_out(name)
            except Invalid:
                self._variants[name] = []
            except ConfigError as error:
                self._variants[name] = []
                self._problems.append(error)
            for problem in self._problems[known:]:
                problem.stage = problem.stage or name
            self._open.pop()
        return self._variants[name]

    def _fan_out(self, name: str) -> list[tuple[sweep.Choice, Stage]]:
        entry = self._entries[name]
        if entry is None:
            raise Invalid
        if not isinstance(entry, Table):
            raise ConfigError("a stage is a mapping", hint=f"write {name}: {{use: ..., ...}}", at=entry.at)
        built = []
        for swept, variant in sweep.variants(name, entry):
            # Which fields name stages shows only as they are converted, so the first pass finds the inputs.
            inputs: set[str] = set()
            first = self._convert(name, variant, None, inputs)
            options = [[choice for choice, _ in self._variants[source]] for source in sorted(inputs)]
            for choice in sweep.combine(swept, options):
                stage, lines = first if choice == swept else self._convert(name, variant, choice, inputs)
                label = sweep.variant_name(name, choice)
                stage._origin = Origin(label, {**lines, "": self._lines[name]}, self._settings)
                self.stages[label] = stage
                built.append((choice, stage))
                if len(built) > sweep.MOST_VARIANTS:
                    raise ConfigError(f"sweeps make over {sweep.MOST_VARIANTS} variants of it", at=entry.at)
        return built

    def _convert(
        self, name: str, entry: Table, choice: sweep.Choice | None, inputs: set[str]
    ) -> tuple[Stage, dict[str, Location]]:
        def stage_named(reference: Scalar) -> Stage:
            source = reference.text
            if source not in self._entries:
                hint = suggest(source, set(self._entries) - {name}, "stages")
                self._problems.append(ConfigError(f"there is no stage '{source}'", hint=hint, at=reference.at))
                raise Invalid
            if source in self._open:
                circle = " -> ".join([*self._open[self._open.index(source) :], source])
                hint = "point one of these inputs at an earlier stage"
                self._problems.append(ConfigError(f"the inputs form a cycle: {circle}", hint=hint, at=reference.at))
                raise Invalid
            inputs.add(source)
            for made_with, stage in self.build(source):
                if choice is None or sweep.agrees(made_with, choice):
                    return stage
            raise Invalid

        converter = Converter(self._folder, self._problems, stage_named)
        return converter.component(Stage, entry), converter.lines
