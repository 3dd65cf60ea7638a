"""Pictures: what is kept of large ones, and that what is drawn can be read back off the axes."""

import re

import numpy as np
import pytest
import xarray as xr
from pages import pixels, read_axis, text, tree

from pipeline import pictures as p
from pipeline.report import scales
from pipeline.report.gallery import figure


def drawn(picture):
    return tree(figure(picture).source)


def points_of(path):
    return np.array(re.findall(r"-?[\d.]+", path.get("d").replace("h0", "")), float).reshape(-1, 2)


def test_a_table_that_one_column_would_cut_off_takes_the_whole_row():
    columns, row = ["sample", "mean", "class 1", "class 2"], ["hippocampus_089", 0.79384, 0.75743, 0.83025]
    assert drawn(p.Table(title="", columns=columns, rows=[row])).get("class") == "wide"
    assert drawn(p.Table(title="", columns=columns[:2], rows=[row[:2]])).get("class") is None


def test_large_pictures_are_bounded_and_keep_their_spikes():
    y = np.sin(np.arange(100_000) / 999)
    y[[777, 54_321]] = 50, -60
    line = p.Line(name="loss", x=np.arange(len(y)), y=y)
    assert len(line.x) <= 2000 and {0, 777, 54_321, 99_999} <= set(line.x)
    np.testing.assert_array_equal(line.y, y[line.x.astype(int)])
    points = p.Points(x=y, y=2 * y)
    assert (len(points.x), points.total, (points.y == 2 * points.x).all()) == (2000, 100_000, True)
    lat, lon = np.linspace(90, -90, 721), np.arange(1440) / 4
    panel = p.Panel(values=xr.DataArray(lat[:, None] + lon), x=lon, y=lat)
    assert panel.values.shape == (181, 360)
    np.testing.assert_array_equal(panel.values, panel.y[:, None] + panel.x)
    assert p.Panel(values=np.ones((3, 5000))).values.shape[0] == 3
    crowded = drawn(p.Panels(title="", rows=[[p.Panel(values=np.ones((360, 360)))] * 10] * 3))
    assert len(crowded.findall(".//img")) == 15 and "15 more panels left out" in text(crowded)
    assert "900 more rows left out" in text(drawn(p.Table(title="", columns=["n"], rows=[[n] for n in range(1000)])))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: p.Line(name="", x=[1, 2], y=[1]), "y has 1 values, but x has 2"),
        (lambda: p.Line(name="", x=np.array([6], "m8[h]"), y=[1]), "give times as numbers"),
        (lambda: p.Line(name="", x=[1], y=[1], low=[0]), "both `low` and `high`"),
        (lambda: p.Panel(values=np.ones((3, 8, 8))), r"not \(3, 8, 8\)"),
        (lambda: p.Panel(values=np.ones((2, 3)), x=[0, 1]), "x has 2 values"),
        (lambda: p.Matrix(title="", values=np.eye(2), rows="abc", columns="ab"), "but the labels"),
        (lambda: p.Table(title="", columns=["a"], rows=[[1, 2]]), "row 0 has 2"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()


@pytest.mark.parametrize("log", [False, True])
def test_a_line_reads_back_off_its_axes_and_breaks_at_a_gap(log):
    x, y = np.array([6, 12, 18, 24, 30]), np.ma.masked_equal([0.5, 2, -1, 40, 90], -1)
    chart = drawn(p.Lines(title="", lines=[p.Line(name="model", x=x, y=y)], log_y=log))
    path = chart.find(".//g/path")
    across, up = points_of(path).T
    assert path.get("d").count("M") == 2 and "1 point missing" in text(chart)
    np.testing.assert_allclose(read_axis(chart, "x", across), [6, 12, 24, 30], atol=0.02)
    np.testing.assert_allclose(read_axis(chart, "y", up, log), y.compressed(), rtol=0.01, atol=0.05 * (not log))


def test_bars_rise_from_zero_whichever_way_they_lie():
    upright = drawn(p.Bars(title="", labels="ab", series={"": [3, -1]}))
    ends = [(float(bar.get("y")), float(bar.get("y")) + float(bar.get("height"))) for bar in upright.iter("rect")]
    np.testing.assert_allclose(read_axis(upright, "y", ends), [[3, 0], [0, -1]], atol=0.01)
    lying = drawn(p.Bars(title="", labels=["a long name" * 3, "b", "c"], series={"": [3, None, -1]}))
    ends = [(float(bar.get("x")), float(bar.get("x")) + float(bar.get("width"))) for bar in lying.iter("rect")]
    np.testing.assert_allclose(read_axis(lying, "x", ends), [[0, 3], [-1, 0]], atol=0.01)


def test_a_parity_plot_resolves_small_differences_of_large_values():
    truth = -29943.5 + np.array([0, 0.1, 0.25])
    chart = drawn(p.Scatter(title="", points=[p.Points(x=truth, y=truth + 0.05)], parity=True))
    across, up = np.concatenate([points_of(path) for path in chart.findall(".//g/path")]).T
    np.testing.assert_allclose(read_axis(chart, "x", across), truth, atol=1e-3, rtol=0)
    np.testing.assert_allclose(read_axis(chart, "y", up), truth + 0.05, atol=1e-3, rtol=0)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_north_is_up_and_west_is_left_however_a_field_is_stored(order):
    values, lat, lon = np.array([[0, 0, np.nan], [1, 0, 0]]), np.array([-30, 30]), np.array([0, 10, 20])
    panel = p.Panel(values=values[order, order], y=lat[order], x=lon[order], colours="grey")
    chart = drawn(p.Panels(title="", rows=[[panel]]))
    (image,) = pixels(chart)
    np.testing.assert_array_equal(image[..., 0], [[255, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(image[..., 3], [[255, 255, 255], [255, 255, 0]])
    marks = {mark.text: mark.get("style") for mark in chart.iter("span")}
    assert (marks["20"], marks["10"]) in [("bottom:66.7%", "left:50.0%"), ("left:83.3%", "left:50.0%")]
    assert "Hatched: missing" in text(chart)


def test_panels_share_a_scale_and_errors_centre_on_zero():
    row = [p.Panel(values=values, label="K", colours="grey") for values in ([[0, 1]], [[1, 2]])]
    row += [p.Panel(values=[[-1, 0, 4]], label="error", colours="diverging"), p.Panel(values=[[[1, 0.2, 0]]])]
    chart = drawn(p.Panels(title="", rows=[row]))
    truth, prediction, error, colour = (image[0, :, :3].astype(int) for image in pixels(chart))
    np.testing.assert_allclose([truth[:, 0], prediction[:, 0]], [[0, 127.5], [127.5, 255]], atol=0.5)
    assert error[1].min() > 240 and error[0, 2] > error[0, 0] > 150 > error[2, 0] > error[2, 2]
    assert colour.tolist() == [[255, 51, 0]]
    assert len(chart.findall(".//div[@class='colours']")) == 2


def test_a_matrix_keeps_its_rows_and_columns():
    chart = drawn(p.Matrix(title="", values=[[1200, 3], [np.nan, 0.5]], rows=["cat", "dog"], columns="ab"))
    cells = [[text(cell) for cell in row] for row in chart.find(".//tbody")]
    assert cells == [["cat", "1,200", "3"], ["dog", "\N{EN DASH}", "0.5"]]
    large = drawn(p.Matrix(title="", values=np.eye(130), rows=range(130), columns=range(130)))
    assert pixels(large)[0].shape[:2] == (100, 100) and "30 more" in text(large)


AWKWARD = [
    [0],
    [0, 0],
    [7, 7],
    [np.nan, np.inf],
    [-1e308, 1e308],
    [1e-320, 0],
    [1e-199, 1e199],
    [1, 1 + 1e-15],
    [-3, -2],
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", AWKWARD, ids=str)
def test_awkward_values_draw_without_a_broken_number(values):
    line = p.Line(name="", x=values, y=values, low=values, high=values)
    found = [p.Lines(title="", lines=[line], log_x=log, log_y=log, reference=-1) for log in (False, True)]
    found += [
        p.Bars(title="", labels=range(len(values)), series={"": values}),
        p.Scatter(title="", points=[p.Points(x=values, y=values)]),
        p.Matrix(title="", values=[values], rows="a", columns=range(len(values))),
        p.Panels(title="", rows=[[p.Panel(values=[values], x=values, y=[0], colours="diverging")], []]),
        *(p.Lines(title="", lines=[]), p.Bars(title="", labels=[], series={}), p.Scatter(title="", points=[])),
    ]
    for picture in found:
        for element in drawn(picture).iter():
            assert not [value for name, value in element.items() if name != "src" and re.search("nan|inf", value)]


def test_ticks_are_round_and_say_their_values():
    assert [label for _, label in scales.covering(np.array([0.013, 0.95])).ticks] == ["0.0", "0.2", "0.4", "0.6", "0.8"]
    assert [label for _, label in scales.covering(np.array([1e-6, 1e-4]), log=True).ticks] == ["10⁻⁶", "10⁻⁵", "10⁻⁴"]
    assert [label for _, label in scales.stepped(np.arange(6.0, 97, 6)).ticks][:3] == ["12", "24", "36"]
