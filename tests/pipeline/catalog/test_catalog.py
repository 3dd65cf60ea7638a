import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, cli, write, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Catalog, CatalogError
from pipeline.catalog import tree
from pipeline.errors import Location
from stages.optimizers import AdamW

TYPED = """
    from pathlib import Path
    from typing import Any
    from pipeline import Transform

    class Typed(Transform):
        text: str = ""
        number: float = 0
        count: int = 0
        flag: bool = False
        file: Path | None = None
        anything: Any = None

        def apply(self, data):
            print("noise")
            return data / self.count
"""

TRAIN = """
    vars: {data: "air_*.nc", rate: 1e-3}
    stages:
      raw: {use: fetch, url: "${data}"}
      parts: {use: split, input: raw, fractions: {train: 0.5, test: 0.5}}
      model:
        use: train
        input: parts
        task: forecast
        model: token_transformer
        optimizer: {use: adamw, lr: "${rate}"}
        steps: 2
      scores: {use: evaluate, input: model}
"""


def typed(tmp_path, fields):
    write(tmp_path / "typed.py", TYPED)
    return write(
        tmp_path / "c.yaml",
        f"stages:\n  raw: {{use: fetch, url: air_0.nc}}\n  t: {{use: 'typed.py:Typed', input: raw, {fields}}}",
    )


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        ("number", "1e-3", 0.001),
        ("number", '"2.5"', 2.5),
        ("text", "NO", "NO"),
        ("text", "0001", "0001"),
        ("text", "1.10", "1.10"),
        ("text", "12:30", "12:30"),
        ("count", "010", 10),
        ("count", "1e3", 1000),
        ("flag", "NO", False),
        ("flag", "on", True),
        ("anything", "[1e-3, NO, 0001, 2, true, '3']", [0.001, "NO", "0001", 2, True, "3"]),
    ],
)
def test_scalars_are_read_by_the_type_of_their_field(tmp_path, field, text, expected):
    value = getattr(Catalog.load(typed(tmp_path, f"{field}: {text}"))["t"], field)
    assert (value, type(value)) == (expected, type(expected))


def test_relative_paths_start_at_the_catalog_or_the_working_directory(tmp_path, monkeypatch):
    catalog = write(tmp_path / "project/c.yaml", 'vars: {data: here}\nstages: {raw: {use: fetch, url: "${data}/*.nc"}}')
    monkeypatch.chdir(tmp_path)
    assert Catalog.load(catalog)["raw"].url == f"{tmp_path}/project/here/*.nc"
    assert Catalog.load(catalog, {"data": "./there"})["raw"].url == f"{tmp_path}/there/*.nc"
    assert Catalog.load(catalog, {"data": "s3://b/x/"})["raw"].url == "s3://b/x/*.nc"
    assert Catalog.load(catalog, {"stages.raw.url": "a.nc"})["raw"].url == f"{tmp_path}/a.nc"
    assert Catalog.load(typed(tmp_path / "project", "file: w.npy"))["t"].file == tmp_path / "project/w.npy"


def test_storage_section_with_environment(tmp_path, bucket, monkeypatch):
    write_files(tmp_path, 1)
    text = f"""
        storage:
          {bucket.url}: {{endpoint_url: "${{env:S3_ENDPOINT}}"}}
        stages:
          raw: {{use: fetch, url: "{bucket.upload(tmp_path / "air_0.nc")}"}}
    """
    catalog = write(tmp_path / "c.yaml", text)
    assert "c.yaml:2: the environment variable S3_ENDPOINT is not set" in cli("run", catalog).err
    monkeypatch.setenv("S3_ENDPOINT", bucket.endpoint)
    assert cli("run", catalog, "--json").statuses == {"raw": "ran"}


def test_every_mistake_is_reported_with_its_line(tmp_path):
    catalog = write(
        tmp_path / "c.yaml",
        """
        stages:
          raw: {use: fetch, url: a.nc, varaibles: [air]}
          parts: {use: splt, input: raw}
          a: {use: normalize, input: b}
          b: {use: normalize, input: a}
          c: {use: normalize, input: rwa}
          d: {use: fetch, url: "${dta}"}
          e: {use: fetch, url: a.nc, url: b.nc}
          f: {use: fetch, url: a.nc, partition_rows: many}
          g: {use: fetch}
        """,
    )
    with pytest.raises(CatalogError) as caught:
        Catalog.load(catalog)
    expected = {2: "did you mean 'variables'", 3: "did you mean 'split'", 5: "cycle: a -> b -> a", 6: "no stage 'rwa'"}
    expected |= {7: "no var 'dta'", 8: "'url' is given twice", 9: "cannot be 'many'", 10: "needs the field 'url'"}
    assert [problem.at.line for problem in caught.value.problems] == list(expected)
    for problem in caught.value.problems:
        assert expected[problem.at.line] in str(problem)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "dat=x"], "did you mean 'data'"),
        (["--set", "data"], "not KEY=VALUE"),
        (["--set", "data=absent.nc"], "c.yaml:3: stage 'raw': nothing matches"),
        (["--set", "stages.model.resources.ranks=3"], "use a batch_size of 30 or 33"),
        (["--set", "stages.scores.split=tset"], "did you mean 'test'"),
        (["--set", "stages.scores.input=raw"], "`input` is a data stage, not a model"),
        (["--set", "stages.model.task.variables=[wind]"], "no variable 'wind'"),
        (["--set", "stages.model.task.history=20"], "a sample spans 21 steps"),
        (["socres"], "did you mean 'scores'"),
        (["--scheduler", "fast"], "not a scheduler"),
    ],
)
def test_a_mistake_exits_with_2_and_no_traceback(tmp_path, arguments, message):
    write_files(tmp_path, 2)
    reply = cli("run", write(tmp_path / "c.yaml", TRAIN), *arguments)
    assert reply.status == 2
    assert message in reply.err and "Traceback" not in reply.err


def test_failing_stage_exits_with_1_and_points_at_the_users_line(tmp_path):
    write_files(tmp_path, 1)
    catalog = typed(tmp_path, "count: 1")
    write(tmp_path / "typed.py", TYPED.replace("data / self.count", "data.wind"))
    reply = cli("run", catalog, "--json")
    assert reply.status == 1
    assert {name: stage["status"] for name, stage in json.loads(reply.out)["stages"].items()} == {
        "raw": "ran",
        "t": "failed",
    }
    assert "c.yaml:3: stage 't': AttributeError" in reply.err and "typed.py:15" in reply.err
    assert "Traceback" not in reply.err and "Traceback" in cli("run", catalog, "--debug").err


def test_plan_runs_nothing_and_a_named_stage_is_stored(tmp_path):
    write_files(tmp_path, 2)
    catalog = write(
        tmp_path / "c.yaml",
        TRAIN.replace("input: parts", "input: scaled") + "      scaled: {use: normalize, input: parts}",
    )
    expected = {"raw": "run", "parts": "fused", "scaled": "run", "model": "run", "scores": "run"}
    assert cli("plan", catalog, "--json").statuses == expected
    assert not (tmp_path / ".pipeline/stores").exists()
    assert cli("run", catalog, "parts", "--json").statuses == {"raw": "ran", "parts": "ran"}


@pytest.mark.slow
def test_sweep_fans_out_dependents_and_shares_what_is_upstream(tmp_path):
    write_files(tmp_path, 2)
    catalog = write(
        tmp_path / "c.yaml", TRAIN.replace("steps: 2", "steps: 2\n        sweep: {optimizer.lr: [1e-3, 0.01]}")
    )
    variants = [f"{stage}[optimizer.lr={rate}]" for stage in ("model", "scores") for rate in (0.001, 0.01)]
    stages = Catalog.load(catalog)
    assert list(stages) == ["raw", "parts", *variants]
    assert stages["scores[optimizer.lr=0.01]"].input.optimizer.lr == 0.01
    assert cli("run", catalog, "scores", "--json").statuses == dict.fromkeys(stages, "ran")


def test_names_that_vars_make_equal_are_refused(tmp_path):
    text = """
        vars: {held_out: test}
        stages:
          raw: {use: fetch, url: a.nc}
          parts: {use: split, input: raw, ranges: {test: {start: 2001}, "${held_out}": {end: 2000}}}
    """
    catalog = write(tmp_path / "c.yaml", text)
    assert list(Catalog.load(catalog, set={"held_out": "val"})["parts"].ranges) == ["test", "val"]
    with pytest.raises(CatalogError, match=r"c.yaml:4: 'test' is given twice"):
        Catalog.load(catalog)


def test_set_takes_numpys_values(tmp_path):
    given = {"stages.model.steps": np.int64(3), "stages.model.epochs": None, "stages.model.clip_norm": np.float32(0.5)}
    model = Catalog.load(write(tmp_path / "c.yaml", TRAIN), set=given)["model"]
    assert (model.steps, model.clip_norm) == (3, 0.5)


def test_progress_is_a_bar_on_a_terminal(tmp_path):
    write_files(tmp_path, 2)
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "run", write(tmp_path / "c.yaml", TRAIN), "raw", "--json"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}
    ) as process:
        os.close(theirs)
        out = process.communicate(timeout=60)[0]
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "\x1b[" in screen and "raw" in screen
    assert json.loads(out)["stages"]["raw"]["status"] == "ran"


SAVED = """\
x-source: &source
  use: fetch
  partition_rows: 8
stages:
  raw:
    <<: *source
    url: my données/a.nc
"""
AS_JSON = {"stages": {"raw": {"use": "fetch", "partition_rows": "8", "url": "my données/a.nc"}}}


@pytest.mark.parametrize(
    "content",
    [
        SAVED.replace("\n", "\r\n").encode("utf-8-sig"),
        SAVED.encode("utf-16"),
        SAVED.replace(": ", ":\t").replace("<<:\t", "<<: ").replace("8", "'8'\t# rows").encode(),
        json.dumps(AS_JSON, indent="\t").encode(),
    ],
    ids=["windows", "utf-16", "tabs", "json"],
)
def test_catalogs_as_people_save_them(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    stage = Catalog.load(tmp_path / "c.yaml")["raw"]
    assert (stage.url, stage.partition_rows) == (str(tmp_path / "my données/a.nc"), 8)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 1_000_001, "1,000,000 bytes"),
        ("a: " + "[" * 400_000, "40 levels"),
        ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)), "200,000 values"),
    ],
    ids=["size", "depth", "aliases"],
)
def test_limits(tmp_path, text, limit):
    with pytest.raises(ValueError, match=limit):
        Catalog.load(write(tmp_path / "c.yaml", text))


def test_a_stage_that_was_pasted_without_its_indent(tmp_path):
    with pytest.raises(ValueError, match="indent it under `stages`"):
        Catalog.load(write(tmp_path / "c.yaml", SAVED + "scaled: {use: normalize, input: raw}"))


def test_set_beats_a_sweep_and_unused_storage_needs_no_variables(tmp_path):
    text = """
        storage: {s3://b: {endpoint_url: "${env:NEVER_SET}"}}
        stages: {raw: {use: fetch, url: a.nc, sweep: {partition_rows: [1, 2]}}}
    """
    path = write(tmp_path / "c.yaml", text)
    assert Catalog.load(path, {"stages.raw.partition_rows": 5})["raw"].partition_rows == 5
    with pytest.raises(ValueError, match="NEVER_SET is not set"):
        Catalog.load(path, {"stages.raw.url": "s3://b/a.nc"})


def test_set_beats_a_sweep_that_a_var_holds(tmp_path):
    text = """
        vars: {grid: {partition_rows: [1, 2]}, same: "${grid}", part: {level: 500, lat: 10}}
        stages: {raw: {use: fetch, url: a.nc, select: "${part}", sweep: "${same}"}}
    """
    path, settings = write(tmp_path / "c.yaml", text), {"stages.raw.partition_rows": 5, "stages.raw.select.level": 850}
    (only,) = Catalog.load(path, settings).select("raw")
    assert (only.partition_rows, only.select) == (5, {"level": "850", "lat": "10"})
    variants = Catalog.load(path, {**settings, "grid": "{partition_rows: [3], gaps: [allow, refuse]}"}).select("raw")
    assert [(stage.partition_rows, stage.gaps) for stage in variants] == [(5, "allow"), (5, "refuse")]


def test_set_reaches_into_each_value_of_a_sweep(tmp_path):
    path = write(tmp_path / "c.yaml", TRAIN.replace("steps: 2", "steps: 2\n        sweep: {optimizer: [adamw, sgd]}"))
    variants = Catalog.load(path, {"stages.model.optimizer.lr": 0.25}).select("model")
    assert [stage.optimizer.definition()[1].lr for stage in variants] == [0.25, 0.25]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(st.characters(max_codepoint=0x7FF)),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc:# ", max_size=4), inner, max_size=3),
    )
)
def test_any_json_is_read_as_it_was_written(value):
    parsed = tree.parse(json.dumps({"a": value}, indent="\t"), Location("c.json", 1), Path(), [])
    assert tree.plain(parsed) == {"a": value}


GATHERING = """
    stages:
      raw: {use: fetch, url: a.nc, sweep: {partition_rows: [1, 2]}}
      part: {use: split, input: raw, sweep: {fractions: [{a: 1}, {a: 0.5, b: 0.5}]}}
      last: %s
"""


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("part[*]", {"last": [(1, 1), (2, 1), (1, 2), (2, 2)]}),
        ("part[partition_rows=2,*]", {"last": [(2, 1), (2, 2)]}),
        ("part[fractions={a: 5e-1, b: 0.5}, raw.partition_rows=*]", {"last": [(1, 2), (2, 2)]}),
        (
            "part[fractions=*]",
            {"last[partition_rows=1]": [(1, 1), (1, 2)], "last[partition_rows=2]": [(2, 1), (2, 2)]},
        ),
    ],
)
def test_a_stage_gathers_variants_and_is_made_for_each_value_left_open(tmp_path, reference, expected):
    catalog = Catalog.load(write(tmp_path / "c.yaml", GATHERING % f'{{use: concat, of: ["{reference}"]}}'))
    made = {name: stage.of for name, stage in catalog.items() if name.startswith("last")}
    assert {name: [(s.input.partition_rows, len(s.fractions)) for s in of] for name, of in made.items()} == expected


def test_a_stage_takes_one_variant_or_is_told_why_not(tmp_path):
    def load(last):
        return Catalog.load(write(tmp_path / "c.yaml", GATHERING % last))

    catalog = load('{use: normalize, input: "raw[partition_rows=2]"}')
    assert catalog["last"].input is catalog["raw[partition_rows=2]"]
    assert [stage.input.partition_rows for stage in catalog.select("part[partition_rows=2]")] == [2, 2]
    with pytest.raises(CatalogError, match=r"no variant 'raw\[seed=2\]'\n.*raw\[partition_rows=1\]"):
        load('{use: normalize, input: "raw[seed=2]"}')
    with pytest.raises(CatalogError, match="takes one stage"):
        load('{use: normalize, input: "raw[*]"}')
    write(
        tmp_path / "mine.py",
        """
        from pipeline import DataStage, Job
        class Gather(Job):
            of: tuple[DataStage, ...] = ()
            by_name: dict[str, DataStage] = {}
        """,
    )
    assert list(load('{use: "mine.py:Gather", by_name: "raw[*]"}')["last"].by_name) == [
        "raw[partition_rows=1]",
        "raw[partition_rows=2]",
    ]
    with pytest.warns(UserWarning, match=r'runs once for each of the 2 variants.*"raw\[\*\]"'):
        load('{use: "mine.py:Gather", of: [raw]}')


def test_a_swept_field_is_not_lost_when_its_owner_is_swept_after_it(tmp_path):
    sweep = "steps: 2\n        sweep: {optimizer.lr: [0.25, 0.5], optimizer: [sgd]}"
    variants = Catalog.load(write(tmp_path / "c.yaml", TRAIN.replace("steps: 2", sweep))).select("model")
    assert [stage.optimizer.definition()[1].lr for stage in variants] == [0.25, 0.5]


def test_fields_of_a_default_component_can_be_swept_and_set(tmp_path):
    text = TRAIN.replace('optimizer: {use: adamw, lr: "${rate}"}', "sweep: {optimizer.lr: [0.25, 0.5]}")
    path = write(tmp_path / "c.yaml", text)
    variants = Catalog.load(path, {"stages.model.optimizer.eps": "1e-4"}).select("model")
    assert [stage.optimizer for stage in variants] == [AdamW(lr=0.25, eps=1e-4), AdamW(lr=0.5, eps=1e-4)]
    with pytest.raises(CatalogError, match="`adamw` has no field 'rate'"):
        Catalog.load(path, {"stages.model.optimizer.rate": 1})
    with pytest.raises(CatalogError, match="'scheduler' does not say what it uses"):
        Catalog.load(path, {"stages.model.scheduler.warmup_steps": 1})
