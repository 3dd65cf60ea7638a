"""Tables and other text in files: every cell and name arrives as it was written, or the error says where it broke."""

import csv
import gzip
import io
import json
import tracemalloc

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import DataError, plan, run, serial
from stages import Fetch
from stages.fetch.readers.delimited import find_table
from stages.fetch.readers.tables import Csv, Json


def fetched(cache, path, **fields):
    return run(Fetch(url=path, **fields), cache=cache).open().load()


def classes(variable):
    return [variable.classes[number] for number in variable.values]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    ("saved", "declared"),
    [
        *[(name, "utf-8") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")],
        *[(name, "cp1252") for name in ("cp1252", "utf-8-sig", "utf-16")],
    ],
)
def test_a_mark_or_else_the_declared_encoding_decides(tmp_path, cache, saved, declared, pack):
    (tmp_path / "a.csv").write_bytes(pack("town,n\r\nZürich,1\r\nZärich,2\r\n".encode(saved)))
    table = fetched(cache, tmp_path / "a.csv", format={"use": "csv", "encoding": declared})
    assert classes(table.town) == ["Zürich", "Zärich"]


def test_an_encoding_is_not_guessed(tmp_path, cache):
    (tmp_path / "a.csv").write_bytes("town\nZürich\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"a\.csv: it is not utf-8 text(.|\n)*encoding: cp1252"):
        fetched(cache, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "+1", "-0"], np.int8([7, 1, 0])),
        (["9007199254740993", "-999999999999999999"], np.array([2**53 + 1, 1 - 10**18])),
        (["0.30000000000000004", "5e-324", "-Infinity"], np.array([0.1 + 0.2, 2.0**-1074, -np.inf])),
        (["1", "", "NA", "n/a", "NULL", "#N/A"], np.array([1] + [np.nan] * 5)),
        (["TRUE", "false"], np.array([True, False])),
        (["None", "NA", "#1"], np.array(["None", "NA", "#1"])),
        (["a\0b", "a\0c"], np.array(["a\0b", "a\0c"])),
    ],
)
@pytest.mark.parametrize("title", ["", "Survey\n"])
def test_cells_keep_their_values(cells, expected, title):
    doubts = []
    columns = Csv().parse(title + "id,y\n" + "".join(f"00{i},{cell}\n" for i, cell in enumerate(cells)), doubts)
    np.testing.assert_array_equal(columns["y"], expected, strict=True)
    assert columns["sample"].tolist() == [f"00{i}" for i in range(len(cells))] and not doubts


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.lists(st.text('a1 ,;"#\r\n\0\x1f\ufeffé'), min_size=2, max_size=2), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t§"),
    end=st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
)
def test_cells_are_those_that_the_standard_library_wrote(rows, delimiter, end):
    rows = [[*row, "last"] for row in rows if not row[0].strip().startswith("# ")] or [["a", "b", "c"]]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=csv.QUOTE_ALL).writerows(rows)
    table = find_table(file.getvalue(), delimiter, 0)
    assert [table.first, *map(list, zip(*table.below, strict=True))] == [[cell.strip() for cell in row] for row in rows]


@pytest.mark.parametrize("title", ["", "Survey\n"])
def test_a_long_table_keeps_its_order(title):
    values = np.arange(300_000).reshape(-1, 2)
    columns = Csv().parse(title + "x,y\n" + "".join(f"{x},{y}\n\n" for x, y in values.tolist()))
    np.testing.assert_array_equal(np.stack([columns["x"], columns["y"]], axis=1), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,y\na,1,2\nb,3", "line 3 has 2 cells, but line 1 has 3"),
        ('id,y\na,"cat\nb,dog\nc,"bird\n', "line 4 is not CSV"),
        ('sep=;\nSurvey\n\nid;y\n"a\nb";1\n\nc;high', "line 8: 'high' in the column 'y'"),
        ("id,y\na,1\n\nid,y\nb,2", "line 4 repeats the header"),
        ("x,x\n1,2", "line 1 names two columns 'x'"),
        ("\n,,\n", "it has no rows"),
    ],
)
def test_a_broken_table_is_refused_at_its_line(text, message):
    with pytest.raises(DataError, match=message):
        Csv().parse(text)


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["10000000000000000000", "10000000000000000001"], "10000000000000000001 in the column 'y' is rounded"),
        (["x2", "x²"], "'x2' and 'x²' in the column 'y' count as one class"),
        (["caf\u00e9", "cafe\u0301"], ""),
    ],
)
def test_cells_that_become_one_are_reported_unless_they_are_the_same_word(cells, doubt):
    doubts = []
    first, second = Csv().parse("\n".join(["y", *cells]), doubts)["y"]
    assert first == second and [text[: len(doubt)] for text in doubts] == ([doubt] if doubt else [])


def test_labels_in_hdf5_that_are_not_utf8_stay_apart(tmp_path, cache):
    def read(name, towns):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"], file["town"] = [1.0, 2.0], np.array(towns)
            file["x"].attrs["units"] = np.bytes_("°C".encode("latin-1"))
        return fetched(cache, tmp_path / name, dims=["sample"], coords={"sample": "town"})

    data = read("a.h5", ["Zürich".encode("latin-1"), "Zärich".encode("latin-1")])
    assert (data["sample"].values.tolist(), data.x.units) == ([r"Z\xfcrich", r"Z\xe4rich"], r"\xb0C")
    with pytest.raises(DataError, match=r"two labels of 'sample' would read alike(.|\n)*UTF-8"):
        read("b.h5", [b"Z\xfcrich", rb"Z\xfcrich"])


def test_names_in_classic_netcdf_that_are_not_utf8_stay_apart(tmp_path, cache):
    data = xr.Dataset({"tempA": ("time", [1.0, 2.0], {"units": "degQ"}), "tempB": ("time", [3.0, 4.0])})
    data = data.expand_dims(hQhe=[10], axis=1)
    data.to_netcdf(path := tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    stored = path.read_bytes().replace(b"tempA", b"temp\xe4").replace(b"tempB", b"temp\xfc")
    path.write_bytes(stored.replace(b"degQ", b"deg\xb0").replace(b"hQhe", b"h\xf6he"))
    data = fetched(cache, path)
    assert {name: data[name].values.tolist() for name in data} == {"temp_xe4": [[1], [2]], "temp_xfc": [[3], [4]]}
    assert data.temp_xe4.units == r"deg\xb0" and data.indexes["h_xf6he"].tolist() == [10]


def test_attributes_that_are_not_utf8_stay_apart():
    assert serial.plain_attrs({"names": np.array([b"\xe4", b"\xfc", "ä".encode()])}) == {
        "names": [r"\xe4", r"\xfc", "ä"]
    }


def test_a_table_takes_little_more_memory_than_its_text():
    text = "".join(f"{row % 7},{row % 251},0,0,0,1,0,{row % 2}\n" for row in range(100)) * 200
    reader = Csv(columns={"pixels": (0, 7)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stages.fetch.readers.delimited._CELLS_AT_ONCE", 1)
        patch.setattr("stages.fetch.readers.delimited._CHARACTERS_AT_ONCE", 1000)
        tracemalloc.start()
        pixels = reader.parse(text)["pixels"]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert pixels[:, 1].tolist() == list(range(100)) * 200 and peak < 4 * len(text)


@pytest.mark.parametrize("form", ["csv", "json"])
def test_one_long_cell_pads_no_other(tmp_path, cache, form):
    names, labels = [*map(str, range(299)), "n" * 10_000], ["a", "b"] * 149 + ["", "c" * 10_000]
    rows = list(zip(names, labels, strict=True))
    text = "id,y\n" + "".join(f"{name},{label}\n" for name, label in rows)
    text = text if form == "csv" else json.dumps([{"id": name, "y": label} for name, label in rows])
    assert sum(column.nbytes for column in {"csv": Csv, "json": Json}[form]().parse(text).values()) < len(text)
    (path := tmp_path / f"a.{form}").write_text(text)
    with pytest.warns(UserWarning, match="blank in 1 rows"):
        table = fetched(cache, path)
        assert plan(Fetch(url=path), cache=cache)["fetch"].status == "cached"  # from the notes
    assert table["sample"].values.tolist() == names and table.y.classes == ["a", "b", "c" * 10_000]
    assert table.y.values.tolist() == [0, 1] * 149 + [-1, 2] and table.y.dtype == np.int64


@pytest.mark.parametrize("value", [1, {"label": 1}])
def test_records_with_keys_of_their_own_are_refused(tmp_path, cache, value):
    (tmp_path / "a.json").write_text(json.dumps([{f"key{row}": value} for row in range(1500)]))
    with pytest.raises(DataError, match=r"a\.json: its records do not share their keys(.|\n)*2,000,000 cells"):
        fetched(cache, tmp_path / "a.json")


def test_a_mapping_by_sample_has_keys_of_its_own_and_is_a_table():
    columns = Json().parse(json.dumps({"labels": {f"key{row}": {"y": row} for row in range(3000)}}))
    assert columns["y"].tolist() == list(range(3000))


SPELT_DATES = [
    (["03/04/2020", "04/04/2020"], "%d/%m/%Y"),
    (["4/3/2020 0:00", "4/4/2020 0:00"], "%m/%d/%Y %H:%M"),
    (["2020/04/03", "2020/04/04"], "%Y/%m/%d"),
    (["03-Apr-2020", "04-Apr-2020"], "%d-%b-%Y"),
    (["April 3, 2020", "April 4, 2020"], "%B %d, %Y"),
    (["3.4.2020", "4.4.2020"], "%d.%m.%Y"),
]


@pytest.mark.parametrize(("cells", "form"), SPELT_DATES)
def test_dates_that_are_not_iso_are_read_as_the_message_advises(cells, form):
    text, doubts = "day;x\n" + "".join(f"{cell};1\n" for cell in cells), []
    try:
        assert Csv().parse(text, doubts)["day"].tolist() == cells  # classes, as released catalogs have them
    except DataError as error:
        assert "." in form
        doubts.append(str(error))
    assert len(doubts) == 1 and all(part in doubts[0] for part in (f"'{cells[0]}'", "'day'", "ISO", f"'{form}'"))
    expected = np.array(["2020-04-03", "2020-04-04"], "M8[us]")
    np.testing.assert_array_equal(Csv(dates=form).parse(text, doubts)["day"], expected)
    np.testing.assert_array_equal(Json(dates=form).parse(json.dumps({"day": cells}), doubts)["day"], expected)
    assert Csv(dates="none").parse(text, doubts)["day"].tolist() == cells and len(doubts) == 1


def test_dates_by_column_make_a_series_and_others_are_reported(tmp_path, cache):
    (path := tmp_path / "a.csv").write_text("day,seen,x\n20200403,2020-01-01,1\n20200404,2020-01-02,2\n20200405,?,3\n")
    with pytest.warns(UserWarning, match=r"a\.csv: the column 'seen' is taken for classes, not dates, as '\?'"):
        table = fetched(cache, path, format={"use": "csv", "dates": {"day": "%Y%m%d"}})
    assert table.x.sel(time="2020-04-04").item() == 2


@pytest.mark.parametrize(
    ("form", "message"),
    [("%m/%d/%Y", "line 3: '13/04/2020' in the column 'day' is not a date of the format"), ("%Q", "is no format")],
)
def test_dates_that_miss_their_format_are_refused(form, message):
    with pytest.raises(DataError, match=message):
        Csv(dates=form).parse("day,x\n12/04/2020,1\n13/04/2020,2\n")
