"""Reading a report back: its elements, tables, axes and pixels."""

import base64
import io
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
from PIL import Image


def tree(source):
    builder = TreeBuilder()

    class Parser(HTMLParser):
        def handle_starttag(self, name, attributes):
            builder.start(name, dict(attributes))
            if name in ("img", "meta"):
                builder.end(name)

        def handle_endtag(self, name):
            assert builder.end(name).tag == name

        def handle_data(self, data):
            builder.data(data)

    Parser().feed(source.strip())
    return builder.close()


def text(element):
    return "".join(element.itertext()).replace("\N{NO-BREAK SPACE}", " ")


def rows(element):
    return [[text(cell) for cell in row] for row in element.iter("tr")]


def section(page, name):
    return next(part for part in page.iter("section") if part.findtext("h2") == f"{name} ")


def figures(element):
    return {figure.findtext("figcaption"): figure for figure in element.iter("figure")}


def pixels(element):
    files = (io.BytesIO(base64.b64decode(image.get("src").partition(",")[2])) for image in element.iter("img"))
    return [np.array(Image.open(file).convert("RGBA")) for file in files]


def read_axis(chart, axis, places, log=False):
    """The values at places in a chart, as a reader finds them from the labels of its ticks."""
    labels = [
        label for label in chart.find(".//svg").findall("text") if label.get("class") == (None, "end")[axis == "y"]
    ]
    at = [float(label.get(axis)) - 3.5 * (axis == "y") for label in labels]  # text stands on its baseline
    values = np.array([float(label.text.replace("\N{MINUS SIGN}", "-").replace(",", "")) for label in labels])
    read = np.polyval(np.polyfit(at, np.log(values) if log else values, 1), places)
    return np.exp(read) if log else read
