"""`pipeline inspect`."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import DEBUG, JSON, pairs
from pipeline.errors import ConfigError, Location
from pipeline.storage import urls
from pipeline.units import format_bytes, plural

_FIELDS = click.Option(
    ["--set", "settings"], multiple=True, metavar="K=V", help="A field of fetch: format=hdf5, 'dims=[t, x]'."
)
_STORAGE = click.Option(
    ["--storage"], multiple=True, metavar="K=V", help="An fsspec option: anon=true, profile=..., endpoint_url=..."
)


@click.command(params=[click.Argument(["url"], nargs=-1, required=True), _FIELDS, _STORAGE, JSON, DEBUG])
def inspect(url: Sequence[str], settings: Sequence[str], storage: Sequence[str], as_json: bool, debug: bool) -> None:
    """Say what a source holds and what looks wrong with it, and print a `fetch` entry to paste.

    URL is a file, a folder or a quoted glob. Nothing is cached, and only some rows are read.
    """
    from pydantic import ValidationError

    from pipeline.graph import registry
    from pipeline.storage.access import Storage

    with replying(as_json, debug) as report:
        options = _values(storage, "--storage")
        fields = {"url": url[0] if len(url) == 1 else list(url), **_values(settings, "--set")}
        reach = dict.fromkeys((f"{urls.scheme(source)}://" for source in url if "://" in source), options)
        try:
            report |= registry.resolve("stages", "fetch").inspect(fields, Storage(reach))
        except ValidationError as error:
            first = error.errors()[0]
            raise ConfigError(f"--set {first['loc'][0]}: {first['msg']}") from None
        shown = [urls.redact(source) for source in url]
        report["fields"]["url"] = shown[0] if len(url) == 1 else shown
    if not as_json:
        _print(report, {"/".join(source.split("/")[:3]): options for source in shown if options and "://" in source})
    sys.exit(0 if report["readable"] else 1)


def _values(texts: Sequence[str], option: str) -> dict[str, Any]:
    from pipeline.catalog import tree, variables

    given = pairs(texts, option)
    return {key: tree.plain(variables.setting(text, Location(f"{option} {key}"), [])) for key, text in given.items()}


def _print(report: Mapping[str, Any], prefixes: Mapping[str, Mapping[str, Any]]) -> None:
    from pipeline.cli.tables import print_table

    if "variables" in report:
        size = format_bytes(report["decoded_bytes"])
        print(f"{plural(report['files'], 'file')} ({', '.join(report['formats'])}), {size} decoded")
        axes = [
            [name + " (rows)" * (name == report["sample_axis"]), str(axis["size"]), axis["labels"]]
            for name, axis in report["axes"].items()
        ]
        print_table(["axis", "size", "labels"], axes, right={"size"})
        columns = ["min", "mean", "max", "missing"]
        rows = []
        for name, variable in report["variables"].items():
            figures = [f"{variable[key]:.6g}" if key in variable else "" for key in ("min", "mean", "max")]
            missing = f"{variable['missing']:.1%}" if variable.get("missing") else ""
            rows.append([name, ", ".join(variable["axes"]), variable["type"], variable["units"], *figures, missing])
        print_table(["variable", "axes", "type", "units", *columns], rows, right=set(columns))
        if report["splits"]:
            print("splits:", ", ".join(f"{name or 'none'} {size}" for name, size in report["splits"].items()), "\n")
        if 0 < report.get("sampled_rows", 0) < report["axes"][report["sample_axis"]]["size"]:
            print(f"The figures are of {report['sampled_rows']} rows at the start, the middle and the end.\n")
    for trait in report.get("traits", ()):
        print(f"meaning: {trait}")
    for problem in report["problems"]:
        print(f"problem: {problem['message']}" + (f"\n  fix: {problem['fix']}" if problem["fix"] else ""))
    if not report["readable"]:
        return
    print("" if report["problems"] else "Nothing looks wrong.\n")
    if report["proposed"]:
        print(f"# Check what was chosen for you: {', '.join(report['proposed'])}")
    for prefix, options in prefixes.items():
        public = {
            k: v if k in ("anon", "profile", "endpoint_url") else f"${{env:{k.upper()}}}" for k, v in options.items()
        }
        print(f"storage:\n  {prefix}: {json.dumps(public)}")
    print("stages:\n  raw:\n    use: fetch")
    for key, value in {**report["fields"], "variables": list(report["variables"])}.items():
        print(f"    {key}: {json.dumps(value, ensure_ascii=False)}")
