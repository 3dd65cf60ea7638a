"""`pipeline inspect`. Everything heavy is imported only once it runs."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click


@click.command()
@click.argument("url", nargs=-1, required=True)
@click.option("--set", "settings", multiple=True, metavar="K=V", help="A field of fetch: format=hdf5, 'dims=[t, x]'.")
@click.option(
    "--storage", multiple=True, metavar="K=V", help="An fsspec option: anon=true, profile=..., endpoint_url=..."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(url: Sequence[str], settings: Sequence[str], storage: Sequence[str], as_json: bool) -> None:
    """Say what a source holds and what looks wrong with it, and print a `fetch` entry to paste.

    URL is a file, a folder or a quoted glob. Nothing is cached, and only some rows are read.
    """
    from pydantic import ValidationError

    from pipeline.errors import PipelineError
    from pipeline.graph import registry
    from pipeline.storage import urls
    from pipeline.storage.access import Storage

    try:
        options = _pairs(storage, "--storage")
        prefixes = {"/".join(urls.redact(own).split("/")[:3]): options for own in url if options and "://" in own}
        fields = {"url": url[0] if len(url) == 1 else list(url), **_pairs(settings, "--set")}
        reach = dict.fromkeys((f"{urls.scheme(own)}://" for own in url if "://" in own), options)
        report = registry.resolve("stages", "fetch").inspect(fields, Storage(reach))
    except ValidationError as error:
        first = error.errors()[0]
        raise click.UsageError(f"--set {first['loc'][0]}: {first['msg']}") from None
    except PipelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    shown = [urls.redact(own) for own in url]
    report["fields"]["url"] = shown[0] if len(url) == 1 else shown
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report, prefixes)
    sys.exit(0 if report["readable"] else 1)


def _pairs(texts: Sequence[str], option: str) -> dict[str, Any]:
    from pipeline.catalog import tree, variables
    from pipeline.errors import ConfigError, Location

    if bad := [text for text in texts if "=" not in text]:
        raise ConfigError(f"{option} {bad[0]} is not KEY=VALUE")
    pairs = (text.split("=", 1) for text in texts)
    return {key: tree.plain(variables.setting(value, Location(f"{option} {key}"), [])) for key, value in pairs}


def _print(report: Mapping[str, Any], prefixes: Mapping[str, Mapping[str, Any]]) -> None:
    if "variables" in report:
        count, megabytes = report["files"], report["decoded_bytes"] / 1e6
        print(f"{count} file{'s' * (count > 1)} ({', '.join(report['formats'])}), {megabytes:,.1f} MB decoded\n")
        axes = [
            [name + " (rows)" * (name == report["sample_axis"]), str(axis["size"]), axis["labels"]]
            for name, axis in report["axes"].items()
        ]
        _table([["axis", "size", "labels"], *axes])
        rows = [["variable", "axes", "type", "units", "min", "mean", "max", "missing"]]
        for name, own in report["variables"].items():
            figures = [f"{own[key]:.6g}" if key in own else "" for key in ("min", "mean", "max")]
            missing = f"{own['missing']:.1%}" if own.get("missing") else ""
            rows.append([name, ", ".join(own["axes"]), own["type"], own["units"], *figures, missing])
        _table(rows)
        if report["splits"]:
            print("splits:", ", ".join(f"{name or 'none'} {size}" for name, size in report["splits"].items()), "\n")
        if 0 < report.get("sampled_rows", 0) < report["axes"][report["sample_axis"]]["size"]:
            print(f"The figures are of {report['sampled_rows']} rows at the start, the middle and the end.\n")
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


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()
