"""The look that all figures share, and their conversion to SVG and PNG."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
GREY = "#767676"
PAGE_WIDTH = 7.2  # inches: two journal columns
PRINT_DPI = 300
_FONT = "DejaVu Sans"  # which comes with Matplotlib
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
        # The browser draws the SVG's text with its own fonts, so a glyph that ours lack is not
        # lost.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        yield


def new_figure(height: float, width: float = PAGE_WIDTH) -> Figure:
    """A figure, in inches. Set its margins by hand: automatic layout draws everything twice."""
    return Figure(figsize=(width, height))


def as_svg(figure: Figure) -> bytes:
    drawing = _rendered(figure, format="svg", dpi=150, metadata={"Date": None})
    return printable(drawing.decode()).encode()


def printable(text: str) -> str:
    """Replace the characters that XML or HTML forbids, as a name from a damaged export may hold
    them.
    """
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def as_png(figure: Figure) -> bytes:
    """Characters that our font lacks come from an installed one, or else are written as code
    points.
    """
    options = {"format": "png", "dpi": PRINT_DPI, "pil_kwargs": {"compress_level": 1}}
    characters = frozenset("".join(text.get_text() for text in figure.findobj(Text))) - {"\n"}
    if not (foreign := characters - _drawable(font_manager.findfont(_FONT), characters)):
        return _rendered(figure, **options)
    figure, (families, undrawable) = deepcopy(figure), _fonts_for(foreign)
    if undrawable:
        codes = {ord(character): f"[U+{ord(character):04X}]" for character in undrawable}
        reword(figure, lambda text: text.translate(codes))
        figure.text(
            0,
            0,
            "No installed font has the characters shown as [U+…]. The SVG has them.",
            va="top",
            size=7,
        )
    for text in figure.findobj(Text):
        text.set_fontfamily([_FONT, *families])
    return _rendered(figure, bbox_inches="tight", **options)


def reword(figure: Figure, change: Callable[[str], str]) -> None:
    for axis in figure.findobj(Axis):  # its labels are made anew at each drawing
        labels = [tick.label1.get_text() for tick in axis.majorTicks]
        if list(map(change, labels)) != labels:
            axis.set_ticklabels([change(label.get_text()) for label in axis.get_ticklabels()])
    for text in figure.findobj(Text):
        text.set_text(change(text.get_text()))


@cache
def _fonts_for(characters: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Installed families that have these characters, and the characters that none has."""
    families = []
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # FreeType cannot draw every font
            # That font is all boxes.
            if "LastResort" not in path and (drawable := _drawable(path, characters)):
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                characters -= drawable
    return tuple(families), characters


def _drawable(font_path: str, characters: frozenset[str]) -> frozenset[str]:
    glyphs = FT2Font(font_path).get_charmap()
    return frozenset(character for character in characters if ord(character) in glyphs)


def _rendered(figure: Figure, **options: object) -> bytes:
    buffer = io.BytesIO()
    with figure_style():
        figure.savefig(buffer, **options)  # type: ignore[arg-type]
    return buffer.getvalue()
