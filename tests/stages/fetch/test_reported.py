"""Inputs modelled on public bug reports, each with its right result, from the development data's generator."""

import runpy
import subprocess
import types

import pytest
from helpers import cli, shared


@pytest.mark.filterwarnings("default")
def test_every_reported_case_passes(tmp_path):
    cases = runpy.run_path(str(shared("make_reported.py")))

    def in_this_process(arguments, **options):
        reply = cli(*arguments)
        return subprocess.CompletedProcess(arguments, reply.status, reply.out, reply.err)

    cases["check"].__globals__["subprocess"] = types.SimpleNamespace(run=in_this_process)
    failed = {}
    for name, case in cases["CASES"].items():
        cases["write"](tmp_path / name, *case)
        passed, seen = cases["check"](tmp_path / name, [])
        failed |= {} if passed else {name: seen}
    assert not failed
