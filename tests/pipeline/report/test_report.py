"""`pipeline report`, on jobs of a user's own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, weather, write, write_files
from pages import figures, read_axis, rows, section, text, tree

JOBS = """
    import json
    import numpy as np
    from pipeline import DataStage, Job, Outcome, pictures as p

    class Study(Job):
        input: DataStage
        rate: float = 1.0
        label: str = "air"
        api_key: str = ""
        steps: int = 4
        maps: int = 1
        fails: bool = False

        def run(self, context, emit):
            log = ({"step": n, "batch/loss": self.rate / n, "val/loss": 2 / n} for n in range(1, self.steps + 1))
            context.write("metrics.jsonl", "".join(json.dumps(line) + "\\n" for line in log).encode())
            assert not self.fails
            name, noise = self.label, np.random.default_rng(0).random((400 if self.maps > 1 else 2, 400))
            words = {"title": name, "caption": name, "section": name}
            axes = {**words, "x": name, "y": name}
            lines = [p.Line(name=name, x=[6, 12], y=[self.rate, 3])]
            lines += [p.Line(name="persistence", x=[6, 12], y=[4, 5], baseline=True)]
            p.save(context, [p.Lines(**axes | {"title": "by lead"}, lines=lines)])
            field = p.Panel(title=name, values=noise, label=name)
            p.save(context, [
                p.Bars(**axes, labels=[name], series={name: [1]}),
                p.Scatter(**axes, points=[p.Points(name=name, x=[1], y=[1])]),
                p.Matrix(**axes, values=[[1]], rows=[name], columns=[name], label=name),
                p.Table(**words, columns=[name], rows=[[name]]),
                *[p.Panels(**axes, row_titles=[name], rows=[[field]])] * self.maps,
            ])
            scores = {"model": self.rate, "persistence": 4.25}
            table = [{"variable": name, "units": "K", "by": by, "figures": {"rmse": x}} for by, x in scores.items()]
            return Outcome({f"{name}/rmse": self.rate, f"{name}s": 16}, {"scores": table})
"""
CATALOG = """
    stages:
      raw: {use: fetch, url: air_*.nc}
      parts: {use: split, input: raw, fractions: {train: 0.75, test: 0.25}}
      study: {use: jobs.py:Study, input: parts}
"""


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, 2)
    write(tmp_path / "jobs.py", JOBS)
    return write(tmp_path / "c.yaml", CATALOG)


def report(*arguments, run=False):
    assert not run or cli("run", *arguments, "--json").stages
    reply = cli("report", *arguments)
    assert reply.status == 0, reply.err
    return tree(Path("report.html").read_text())


def test_it_shows_each_stage_and_what_a_job_found(catalog):
    ran = cli("run", catalog, "--json").stages
    page = report(catalog)
    overview = {row[0]: row[1:] for row in rows(page.find(".//section"))}
    assert overview["raw"][:3] == ["fetch", "done", "time 16, lat 5, lon 6"]
    assert float(overview["raw"][3].removesuffix(" kB")) == pytest.approx(ran["raw"]["bytes"] / 1000, rel=0.01)
    assert all(0 <= float(overview[name][4].removesuffix(" s")) <= ran[name]["seconds"] + 0.06 for name in ran)
    assert [link.findtext("title") for link in page.find(".//svg").iter("a")] == ["raw", "parts", "study"]
    assert {link.get("href") for link in page.iter("a")} == {f"#{s.get('id')}" for s in page.findall(".//*[@id]")}
    air, values = rows(section(page, "raw"))[1], weather(16).air.values.astype("float64")
    assert air[:4] == ["air", "time 16, lat 5, lon 6", "float32", "K"]
    expected = [values.mean(), values.std(), values.min(), values.max(), 0]
    np.testing.assert_allclose([float(cell) for cell in air[4:]], expected, rtol=1e-4)
    assert "from 2020-01-01 00:00 to 2020-01-04 18:00" in text(section(page, "raw"))
    assert "train 12test 4" in text(section(page, "parts"))
    study = section(page, "study")
    assert rows(study)[:3] == [["variable", "", "rmse"], ["air (K)", "model", "1"], ["", "persistence", "4.25"]]
    assert len(study.findall(".//figure")) == 7
    loss = figures(study)["loss"]
    heights = [float(dot.get("cy")) for dot in loss.iter("circle") if "validation" in text(dot)]
    np.testing.assert_allclose(read_axis(loss, "y", heights), [2, 1, 2 / 3, 0.5], atol=0.01)


def test_it_computes_nothing_and_shows_nothing_stale(catalog):
    assert "Wrote report.html" in cli("report", catalog).out
    assert [row[2] for row in rows(report(catalog).find(".//section"))[1:]] == ["not run"] * 3
    assert json.loads(cli("ls", catalog, "--json").out)["results"] == []
    assert cli("run", catalog).status == 0
    study = section(report(catalog, "--set", "stages.study.rate=2"), "study")
    assert "Not run yet: rate: 1 -> 2" in text(study) and not figures(study) and not rows(study)
    assert cli("run", catalog, "--set", "stages.study.fails=true").status == 1
    study = section(report(catalog, "--set", "stages.study.fails=true"), "study")
    assert "Failed: " in text(study) and "Training so far" in text(study) and list(figures(study)) == ["loss"]
    assert "study" not in text(report(catalog, "parts").find("body/main/section"))


def test_a_sweep_is_compared_in_one_table_and_one_chart(catalog):
    write(catalog, CATALOG.replace("input: parts}", "input: parts, sweep: {rate: [0.5, 2, 3]}}"))
    assert cli("run", catalog, "study[rate=0.5]", "study[rate=2]").status == 0
    study = section(report(catalog), "study")
    assert [row[1:] for row in rows(study)[1:4]] == [["rate=0.5", "0.5"], ["rate=2", "2"], ["persistence", "4.25"]]
    assert [text(key) for key in figures(study)["by lead"].iter("li")] == ["rate=0.5", "rate=2", "persistence"]
    assert [text(key) for key in figures(study)["loss: validation"].iter("li")] == ["rate=0.5", "rate=2"]
    assert "2 of 3 done" in text(study) and "1 variant not run yet" in text(study)


def test_a_sweep_that_is_cut_keeps_its_baselines(catalog, monkeypatch):
    monkeypatch.setattr("pipeline.report.results.MOST_ROWS", 3)
    write(catalog, CATALOG.replace("input: parts}", "input: parts, sweep: {rate: [1, 2, 3, 4]}}"))
    study = section(report(catalog, run=True), "study")
    assert [row[1] for row in rows(study.find(".//table"))[1:]] == ["rate=1", "rate=2", "persistence"]
    assert "2 more rows left out" in text(study)


def test_users_text_stays_text_and_nothing_is_fetched(catalog):
    odd = "<u>\"' onload=x &lt;</title></svg><script>a()</script>"
    data = weather(8).rename(air="<u>air", lon="<u>lon")
    data["<u>air"].attrs["units"] = odd
    data.to_zarr("<u>.zarr", zarr_format=2)
    stages = {"<u>raw": {"use": "fetch", "url": "<u>.zarr"}}
    stages["<u>job"] = {"use": "jobs.py:Study", "input": "<u>raw", "label": odd}
    page = report(write(Path("<u>.yaml"), json.dumps({"stages": stages})), run=True)
    assert not {"u", "script", "link", "iframe"} & {element.tag for element in page.iter()}
    attributes = [pair for element in page.iter() for pair in element.items()]
    assert not any(name.startswith("on") for name, _ in attributes)
    assert all(value.startswith(("#", "data:image/png")) for name, value in attributes if name in ("src", "href"))
    assert not re.search(r"url\(|@import", page.findtext("head/style"))
    assert page.findtext("head/title") == "<u>.yaml"
    assert rows(section(page, "<u>raw"))[1][:4] == ["<u>air", "time 8, lat 5, <u>lon 6", "float32", odd]
    assert page.find(".//img").get("alt") == odd


def test_it_reads_a_cache_on_s3_and_shows_no_credential(catalog, bucket, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "tok-0123456789-0123456789-0123456789-0123456789-0123456789")
    label = "${env:LAB_TOKEN} throwaway-secret https://me:hunter2@127.0.0.1/a?X-Amz-Signature=f00dfeed"
    storage = f"    storage:\n      {bucket.url}: {{endpoint_url: '{bucket.endpoint}'}}\n"
    write(catalog, CATALOG.replace("parts}", f"parts, api_key: k-99887766, label: '{label}'}}") + storage)
    page = report(catalog, "--cache", f"{bucket.url}/cache", run=True)
    assert len(page.findall(".//figure")) == 7 and "https://127.0.0.1/a" in text(page)
    assert not re.search("tok-0|throwaway-s|hunter2|f00dfeed|k-998", Path("report.html").read_text())
    assert cli("report", catalog, "--cache", f"{bucket.url}/cache", "--output", f"{bucket.url}/r.html").status == 0
    assert len(tree(bucket.fs.cat(f"{bucket.url}/r.html").decode()).findall(".//figure")) == 7
    assert not Path(".pipeline").exists()


def test_a_huge_run_gives_a_small_page(catalog):
    page = report(catalog, "--set", "stages.study.steps=20000", "--set", "stages.study.maps=100", run=True)
    assert Path("report.html").stat().st_size < 4_300_000
    left_out = int(re.search(r"(\d+) more pictures left out", text(page))[1])
    assert len(page.findall(".//img")) + left_out == 100
    assert "20,000" in text(figures(page)["loss"])


def test_a_damaged_file_is_named_and_the_rest_is_drawn(catalog):
    file = Path(cli("run", catalog, "--json").stages["study"]["url"], "pictures.json")
    file.write_text(file.read_text().replace("by lead", "by load"))
    assert "pictures.json of 'study' is not drawn" in cli("report", catalog).err
    study = section(report(catalog), "study")
    assert "gone or damaged" in text(study) and list(figures(study)) == ["loss"]


def test_it_overwrites_only_what_it_is_told_to(catalog):
    mine = write(Path("report.html"), "mine")
    for options, complaint in [((), "is not a report"), (("-o", catalog), "catalog itself"), (("-o", "."), "folder")]:
        reply = cli("report", catalog, *options)
        assert (reply.status, complaint in reply.err) == (2, True)
    assert mine.read_text() == "mine" and "stages:" in catalog.read_text()
    assert "cannot write" in cli("report", catalog, "-o", "report.html/a.html").err
    assert cli("report", catalog, "--output", "new/a.html").status == cli("report", catalog, "-o", mine).status == 0
    for source in (Path("new/a.html").read_text(), mine.read_text(), cli("report", catalog, "-o", "-").out):
        assert tree(source).findtext("head/title") == "c.yaml"


def test_the_documented_job_draws_its_pictures(catalog):
    write(Path("mine.py"), (ROOT / "docs/report.md").read_text().partition("```python")[2].partition("```")[0])
    write(catalog, CATALOG.replace("jobs.py:Study", "mine.py:Climate"))
    assert list(figures(report(catalog, run=True))) == ["Mean", "By latitude"]


def test_it_draws_a_real_training_without_importing_torch(catalog):
    jobs = """
      tokens: {use: tokenize, input: parts, size: {lon: 3}}
      model: {use: train, input: tokens, task: forecast, model: token_transformer, steps: 2, log_every: 1,
              batch_size: 2}
      scores: {use: evaluate, input: model, baselines: [persistence]}
    """
    write(catalog, CATALOG.rstrip() + jobs)
    metrics = cli("run", catalog, "--json").stages["scores"]["metrics"]
    script = (
        "import sys; from pipeline.cli.main import main; main(['report', 'c.yaml'], standalone_mode=False);"
        "assert not {'torch', 'matplotlib', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    page = tree(Path("report.html").read_text())
    assert list(figures(section(page, "model"))) == ["loss", "learning rate"]
    assert "training batches" in text(section(page, "model"))
    header, *scored = rows(section(page, "scores").find(".//table"))
    shown = {row[1]: float(row[header.index("rmse")]) for row in scored}
    assert shown == pytest.approx({"model": metrics["air/rmse"], "persistence": metrics["persistence/air/rmse"]}, 1e-4)
