"""`pipeline schema`."""

from __future__ import annotations

import json

import click

from pipeline.cli.reply import replying


@click.command()
def schema() -> None:
    """Print the JSON schema of catalogs, for an editor."""
    from pipeline.cli.json_schema import catalog_schema

    with replying(as_json=False, debug=False):
        document = catalog_schema()
    print(json.dumps(document, indent=2))
