"""The look that all figures share, and their conversion to SVG and PNG."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
GREY = "#767676"
PAGE_WIDTH = 7.2  # inches: two journal columns
PRINT_DPI = 300
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@contextmanager
def figure_style() -> Iterator[None]:
    """Draw in the house style, whatever the user's own Matplotlib settings are."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rc("font", size=8.5)
        matplotlib.rc("axes", titlesize=9, titlelocation="left", linewidth=0.6)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("legend", frameon=False)
        matplotlib.rc("text", parse_math=False)  # users' names may hold $
        matplotlib.rc("svg", fonttype="none", hashsalt="habitome")
        # The browser draws the SVG's text with its own fonts, so a glyph that ours lack is not lost.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield


def new_figure(height: float, width: float = PAGE_WIDTH) -> Figure:
    """A figure, in inches. Set its margins by hand: automatic layout draws everything twice."""
    return Figure(figsize=(width, height))


def as_svg(figure: Figure) -> bytes:
    drawing = _rendered(figure, format="svg", dpi=150, metadata={"Date": None})
    return printable(drawing.decode()).encode()


def printable(text: str) -> str:
    """Replace the characters that XML or HTML forbids, as a name from a damaged export may hold them."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def as_png(figure: Figure) -> bytes:
    return _rendered(figure, format="png", dpi=PRINT_DPI, pil_kwargs={"compress_level": 1})


def _rendered(figure: Figure, **options: object) -> bytes:
    buffer = io.BytesIO()
    with figure_style():
        figure.savefig(buffer, **options)  # type: ignore[arg-type]
    return buffer.getvalue()
