"""Finds the fenced examples of a page of the manual, and follows them in order as a reader would.

| Fence | What happens |
|---|---|
| `python` | It runs, with the names that the page has defined so far. |
| `sh`, `console` | `pipeline` and `python` run. Installers and launchers are checked against what they name. |
| `yaml` | A catalog is loaded and planned. A part of one is put among stand-ins for the rest, and loaded. |
| `toml`, `json` | It is parsed. |
| `text`, `mermaid` | Nothing: it is output or a diagram. |

A first line such as `# mine.py` or `# forecast.yaml` also saves the example under that name. `<!-- not run: REASON -->`
on the line before a fence leaves only the checks that need no running: syntax, imports, options and fields.

Two things differ from the page. Each remote URL becomes a folder under `remote/`, so nothing leaves the machine; and a
catalog trains on one rank, for an epoch or two.
"""

import ast
import importlib.util
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml
from helpers import ROOT, cli

from pipeline import Catalog, CatalogError
from pipeline.cli.main import main
from stages import Train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<reason>[^\n]+) -->\n+)?(?P<indent> *)```(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
SECTIONS = {"stages", "vars", "storage", "cache", "compute"}
TRAIN = {"use": "train", "input": "scaled", "task": "forecast", "model": "token_transformer", "epochs": 1}
TRAINED = {"model": TRAIN, "autoencoder": {**TRAIN, "task": "autoencode", "model": "autoencoder"}}
"""The train stages that a fragment may name without defining them. Any other such name stands for data."""
POTENTIAL = {**TRAIN, "task": "potential", "model": "deep_potential"}


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    language: str
    text: str
    not_run: str | None

    @property
    def file(self):
        return (match := re.match(r"# ([\w./-]+\.(?:py|yaml))\n", self.text)) and Path(match[1])


def examples(page):
    text = page.read_text()
    found = list(FENCE.finditer(text))
    assert 2 * len(found) == len(re.findall(r"^[ >]*(?:```|~~~)", text, re.MULTILINE)), f"{page} has an odd fence"
    return [
        Example(page, text.count("\n", 0, m.start("text")), m["language"], textwrap.dedent(m["text"]), m["reason"])
        for m in found
    ]


class Reader:
    """Follows examples in the working directory. `provide(text)` makes the files that an example takes for granted."""

    def __init__(self, provide):
        self.names = {"__name__": "__main__"}
        self._provide, self._remote = provide, Path("remote").absolute()

    def follow(self, example):
        ways = {
            "python": self._python,
            "sh": self._shell,
            "console": self._shell,
            "yaml": self._yaml,
            "toml": lambda _, text: _check_toml(text),
            "json": lambda _, text: json.loads(text),
            "text": lambda *_: None,
            "mermaid": lambda *_: None,
        }
        assert example.language in ways, f"start the fence with one of {', '.join(ways)}"
        text = self._local(example.text)
        if example.file:
            example.file.write_text(text)
        if example.language in ("python", "sh", "console") and not example.not_run:
            self._provide(text)
        ways[example.language](example, text)

    def _local(self, text):
        return re.sub(r"\b(?:s3|gs|gcs|https?)://", f"{self._remote}/", text)

    def _shrink_catalogs(self):
        for path in Path().rglob("*.yaml"):
            if ".pipeline" not in path.parts:
                text = re.sub(r"\b(ranks|epochs): \d+", r"\1: 1", self._local(path.read_text()))
                path.write_text(re.sub(r"\bsteps: \d+", "steps: 2", text))

    def _python(self, example, text):
        tree = ast.increment_lineno(ast.parse(text), example.line)
        if example.not_run:
            tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        self._shrink_catalogs()
        exec(compile(tree, example.page, "exec"), self.names)

    def _shell(self, example, text):
        lines = text.replace("\\\n", " ").splitlines()
        if example.language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        commands = [shlex.split(part, comments=True) for line in lines for part in line.split(" && ")]
        assert any(commands), "it holds no command"
        for words in filter(None, commands):
            self._command(words, run=not example.not_run)

    def _command(self, words, run):
        match words:
            case [*start, ">", file]:
                Path(file).write_text(self._command(start, run) or "")
            case ["pipeline", *arguments]:
                parse_command(arguments)
                if run:
                    self._shrink_catalogs()
                    reply = cli(*(re.sub(r"\.epochs=\d+", ".epochs=2", word) for word in arguments))
                    assert reply.status == 0, f"{shlex.join(words)}\n{reply.out}{reply.err}"
                    return reply.out
            case ["srun" | "torchrun", *rest]:  # test_clusters.py starts them
                parse_command(rest[rest.index("pipeline") + 1 :])
            case ["sbatch", script]:  # there is no SLURM to submit it to
                subprocess.run(["bash", "-n", script], check=True)
            case ["make", *targets]:  # they install, or run these tests
                subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
            case ["pip", "install", *wanted]:  # .ci/check_wheel.py installs
                check_extras(" ".join(wanted))
            case ["python", "-m", module, *_]:  # benchmarks take minutes
                assert (ROOT / f"{module.replace('.', '/')}.py").exists() or importlib.util.find_spec(module)
            case ["python", script, *_]:
                assert Path(script).is_file()
                if run:
                    with mock.patch.object(sys, "argv", words[1:]):
                        runpy.run_path(script, run_name="__main__")
            case ["cd", folder]:
                os.chdir(folder)
            case _:
                raise AssertionError(f"tests/support/manual.py cannot follow `{shlex.join(words)}` yet")
        return None

    def _yaml(self, example, text):
        with mock.patch.dict(os.environ, dict.fromkeys(re.findall(r"\$\{env:(\w+)\}", text), "http://127.0.0.1:1")):
            if not re.search(r"^stages:", text, re.MULTILINE):
                for fragment in _alternatives(text):
                    about_atoms = example.page.name.startswith(("atoms", "lammps"))
                    _load_fragment(fragment, {**TRAINED, "model": POTENTIAL} if about_atoms else TRAINED)
                return
            file = example.file or Path("example.yaml")
            file.write_text(text)
            Catalog.load(file)
            if not example.not_run:
                self._provide(text)
                reply = cli("plan", file)
                assert reply.status == 0, reply.err


def parse_command(arguments):
    """Raises unless the command takes these arguments."""
    assert arguments[0] in main.commands, f"pipeline has no command '{arguments[0]}'"
    main.commands[arguments[0]].make_context(arguments[0], list(arguments[1:]))


def check_extras(text):
    for extras in re.findall(r"(?:chunkline|\.)\[([\w,]+)\]", text):
        assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"]), f"[{extras}] is not an extra"


def _check_toml(text):
    assert set(tomllib.loads(text).get("project", {}).get("entry-points", {})) <= set(PROJECT["entry-points"])


def _alternatives(text):
    """The mappings in a fragment. A key that comes again starts another."""
    found = [{}]
    for key, value in yaml.compose(text, yaml.BaseLoader).value:
        if key.value in found[-1]:
            found.append({})
        found[-1][key.value] = _as_text(value)
    return found


def _as_text(node):
    """Scalars stay text, as they do for a catalog, which reads each by its field's type."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_text(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item) for item in node.value]
    return node


class _Dumper(yaml.SafeDumper):
    yaml_representers = {  # noqa: RUF012
        **yaml.SafeDumper.yaml_representers,
        yaml.ScalarNode: lambda self, node: self.represent_scalar(
            self.resolve(yaml.ScalarNode, node.value, (not node.style, False)), node.value, node.style
        ),
    }


def _load_fragment(fragment, trained):
    """A fragment holds sections of a catalog, or stages, or fields of a train stage."""

    def is_stage(entry):
        use = entry["use"].value if isinstance(entry, dict) and "use" in entry else None
        return use in PROJECT["entry-points"]["chunkline.stages"]

    if set(fragment) <= SECTIONS:
        catalog = {**fragment, "stages": {"model": TRAIN}}
    elif set(fragment) <= set(Train.model_fields) | {"sweep"} and not any(map(is_stage, fragment.values())):
        length = {"epochs": None} if "steps" in fragment else {}
        catalog = {"stages": {"example": {**trained["model"], **length, **fragment}}}
    else:
        catalog = {"stages": fragment}
    while True:
        Path("fragment.yaml").write_text(yaml.dump(catalog, Dumper=_Dumper, sort_keys=False))
        try:
            return Catalog.load("fragment.yaml")
        except CatalogError as error:
            if not (absent := set(re.findall(r"there is no stage '(\w+)'", str(error))) - set(catalog["stages"])):
                raise
        for name in absent:
            catalog["stages"][name] = trained.get(name, {"use": "fetch", "url": f"{name}.nc"})
