"""Font fallback and text shaping for PDFs, for any script that an installed font covers."""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from functools import cache
from xml.sax.saxutils import escape

from reportlab.lib import colors
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont
from reportlab.platypus import Paragraph

from agent.reporting.images.canvas import get_font_path
from agent.reporting.text import findings as findings_text

TEXT_COLOUR = colors.HexColor("#17212b")
MUTED_COLOUR = colors.HexColor("#566372")
BODY_STYLE = ParagraphStyle(
    "body", fontName="Text", fontSize=8.5, leading=11.5, textColor=TEXT_COLOUR
)
# The PDF viewer substitutes its own fonts for these CID fonts, so they need no file.
_KOREAN_FONT = "HYSMyeongJo-Medium"
_CHINESE_AND_JAPANESE_FONT = "STSong-Light"
# Latin, Greek and Cyrillic need no shaping, and stay searchable without it.
_SHAPED_CHARACTER = "[\u0590-\u1cff]"
# A hyphen inside a right-to-left name is not a boundary.
_RIGHT_TO_LEFT = "[\u0590-\u08ff]"
_SHAPING_BOUNDARY = re.compile(
    f"(?<={_SHAPED_CHARACTER})(?=[!-~])(?!-{_RIGHT_TO_LEFT})|(?<=[!-~])(?<!{_RIGHT_TO_LEFT}-)(?={_SHAPED_CHARACTER})"
)
_WORD_JOINER = "\u2060"


@cache
def _load_default_font() -> TTFont:
    pdfmetrics.registerFont(TTFont("Bold", get_font_path(bold=True)))
    for name in (_KOREAN_FONT, _CHINESE_AND_JAPANESE_FONT):
        pdfmetrics.registerFont(UnicodeCIDFont(name))
    pdfmetrics.registerFont(font := TTFont("Text", get_font_path()))
    return font


@cache
def _list_system_fonts() -> list[tuple[str, set[int]]]:
    """Return the path and code points of each installed font, regular sans-serif ones first."""
    from matplotlib import font_manager, ft2font

    paths = sorted(
        font_manager.findSystemFonts(),
        key=lambda path: ("Regular" not in path, "Sans" not in path, len(path), path),
    )
    return [
        (path, set(ft2font.FT2Font(path).get_charmap()))
        for path in paths
        if path.endswith((".ttf", ".ttc"))
    ]


@cache
def _find_fallback_font(characters: frozenset[int]) -> str | None:
    """Return the name of a font that covers the code points in `characters`, or None."""
    for path in (path for path, supported in _list_system_fonts() if characters <= supported):
        try:
            if path not in pdfmetrics.getRegisteredFontNames():
                pdfmetrics.registerFont(TTFont(path, path))
        except TTFError:  # The font's outline format or licence does not allow embedding.
            continue
        return path
    if all(unicodedata.east_asian_width(chr(character)) in "WF" for character in characters):
        return (
            _KOREAN_FONT
            if any(0xAC00 <= character <= 0xD7AF for character in characters)
            else _CHINESE_AND_JAPANESE_FONT
        )
    return None


def _split_font_runs(word: str) -> Iterator[tuple[str, str | None]]:
    """Yield each run of `word` with its font: "" for the default font, None if no font covers it."""
    glyphs = _load_default_font().face.charToGlyph
    for is_default_font, characters in itertools.groupby(
        word, lambda character: ord(character) in glyphs
    ):
        run = "".join(characters)
        yield run, "" if is_default_font else _find_fallback_font(frozenset(map(ord, run)))


def can_print(text: str) -> bool:
    """Return whether every character of `text` has a font."""
    return all(font is not None for word in text.split() for _, font in _split_font_runs(word))


def make_paragraph(value: object, style: ParagraphStyle = BODY_STYLE) -> Paragraph:
    """Return `value` as a paragraph with font fallback.

    The shaper orders the letters of a word; the words of a right-to-left name are reversed here.
    """
    _load_default_font()
    text = unicodedata.normalize("NFC", findings_text.apply_typography(str(value)))
    effective_style = (
        ParagraphStyle("shaped", style, shaping=1) if re.search(_SHAPED_CHARACTER, text) else style
    )
    return Paragraph("<br/>".join(map(_format_line_markup, text.splitlines())), effective_style)


def _format_line_markup(line: str) -> str:
    # The shaper uses one font and direction for each word, so punctuation becomes its own word.
    words = _SHAPING_BOUNDARY.sub(f" {_WORD_JOINER} ", line).split()
    groups = itertools.groupby(words, lambda word: bool(re.search(_RIGHT_TO_LEFT, word)))
    ordered = [
        word
        for is_right_to_left, group in groups
        for word in list(group)[:: -1 if is_right_to_left else 1]
    ]
    markup = " ".join(
        "".join(itertools.starmap(_format_run_markup, _split_font_runs(word))) for word in ordered
    )
    return markup.replace(f" {_WORD_JOINER} ", '<font size="1"> </font>')


def _format_run_markup(run: str, font: str | None) -> str:
    return f'<font name="{escape(font)}">{escape(run)}</font>' if font else escape(run)
