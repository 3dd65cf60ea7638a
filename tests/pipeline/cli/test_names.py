"""Names that look like markup or like a terminal's commands stay text."""

import html
import io
import json
import re

import numpy as np
import pytest
import yaml
from helpers import cli, weather, write

from pipeline.cli import progress
from pipeline.events import Progress, StageStarted

RETITLE = "\x1b]0;owned\x07\x9b2J\u202e"
SPELT = r"\x1b]0;owned\x07\x9b2J\u202e"
MARKUP = '"] --> x["<img src=x onerror=alert(1)> `*a*` _b_ &lt; #35; \\N %%{init}%%'


def swept(folder, value):
    """A catalog in which a value is part of a stage's name."""
    weather(4).to_netcdf(folder / "a.nc")
    stage = {"use": "fetch", "url": "a.nc", "sweep": {"attrs.air.note": [value]}}
    return write(folder / "c.yaml", yaml.safe_dump({"stages": {"raw": stage}}))


def test_a_files_names_cannot_command_the_terminal(tmp_path):
    np.savez(tmp_path / f"{RETITLE}.npz", **{f"v{RETITLE}": np.ones((3, 2))})
    shown = cli("inspect", tmp_path).out
    assert not set(shown) & set("\x1b\x07\x9b\u202e")
    assert f"v{SPELT}" in shown
    assert yaml.safe_load(shown[shown.index("stages:") :])["stages"]["raw"]["variables"] == [f"v{RETITLE}"]
    assert list(json.loads(cli("inspect", tmp_path, "--json").out)["variables"]) == [f"v{RETITLE}"]
    catalog = write(tmp_path / "c.yaml", "stages: {raw: {use: fetch, url: '*.npz', float64: [absent]}}")
    error = cli("run", catalog).err
    assert f"v{SPELT}" in error and "\x1b" not in error


@pytest.mark.parametrize("command", ["plan", "run", "graph"])
def test_nor_can_a_stages_name(tmp_path, command):
    reply = cli(command, swept(tmp_path, "\x9b2J\u202e"))
    assert r"\x9b2J\u202e" in reply.out
    assert not set(reply.out + reply.err) & set("\x9b\u202e")


def test_nor_can_either_in_a_progress_bar():
    from rich.console import Console

    bars, console = progress._Bars(), Console(file=io.StringIO(), width=200)
    bars(StageStarted(RETITLE, RETITLE))
    bars(Progress(RETITLE, "steps", 1, 2, {RETITLE: 1.0}))
    console.print(bars.display)
    assert console.file.getvalue().count(SPELT) == 2


def test_markup_in_a_name_is_text_in_a_diagram(tmp_path):
    catalog = swept(tmp_path, MARKUP)
    name = cli("graph", catalog).out.removesuffix(" (Fetch)\n")
    assert "<img src=x" in name

    label = re.fullmatch(r'flowchart TD\n  n0\["(.*)<br>Fetch"\]\n', cli("graph", catalog, "--format=mermaid").out)[1]
    assert not re.search(r'["<>`*&%\\]|\b_', label)
    # Mermaid turns #35; into &#35; and #lt; into &lt;, which the browser then shows.
    assert html.unescape(re.sub(r"#(\w+);", lambda m: f"&{'#' * m[1].isdigit()}{m[1]};", label)) == name

    label = re.search(r'label="((?:[^"\\]|\\.)*)"\];\n', cli("graph", catalog, "--format=dot").out)[1]
    assert html.unescape(re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], label)) == f"{name}\nFetch"
