"""Reads a Lung-RADS category from the whole text of a report (clinical rule 10).

A *mention* is any token that may be a category. A number is a mention unless the text shows it to
be something else, so an unforeseen wording leads to a review and not to a wrong category.
A *statement* is a mention that directly follows "Lung-RADS" and is not hedged.

A line break may stand for a space or may split a word, so every pattern accepts both readings.
"""

import bisect
import re
import unicodedata
from collections.abc import Iterator

from agent.db.event_types import FinalCategorySet
from agent.screening.hl7_handlers.patient_matching import NeedsReviewError
from cadcore.guidelines.rules import rank_category

MAX_TEXT_LENGTH = 200_000
_WORD_START = r"(?<![a-z])"
_WORD_END = r"(?![a-z])"
_BREAK = r"(?:-?\n)?"


def _make_pattern(words: str) -> str:
    """Return a regex for any of the `|`-separated literal `words`, wrapped at any column."""
    alternatives = (
        _BREAK.join(r"\s?" if character == " " else re.escape(character) for character in word)
        for word in sorted(words.split("|"), key=len, reverse=True)
    )
    return f"(?:{'|'.join(alternatives)})"


def _make_word_pattern(words: str) -> str:
    return f"{_WORD_START}{_make_pattern(words)}{_WORD_END}"


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_NAME = rf"{_make_pattern('lung')}[\s-]{{0,3}}{_make_pattern('rads')}"
_CATEGORY_WORD = _WORD_START + _make_pattern("category|categories|categorized|categorised")
_VERSION_NUMBER = r"(?:2\n?0\n?[12]\n?\d|1\n?\.\n?[01])(?!\d)"
_VERSION = rf"(?:{_make_pattern('version|v.|v')}\s?)?{_VERSION_NUMBER}"
_LABEL = _make_pattern("assessment|category|cat.|cat|score|overall|final|is|of") + _WORD_END
# Possessive, so that no part of a version is given back and read as a category.
_FILLER = rf"(?:[\s:=,()*_-]|{_VERSION}|{_LABEL}){{0,32}}+"
_LETTERED = rf"4[\s-]{{0,2}}[abx]s?{_WORD_END}"
_NUMBER_WORDS = {"zero": "0", "one": "1", "two": "2", "three": "3", "four": "4"}
_NUMBER_WORDS |= {"ii": "2", "iii": "3", "iv": "4"}
# Not part of a longer number, or a stage such as T4a.
_TOKEN = _compile_pattern(
    rf"(?<!\d)(?<!\d[.,])(?<!t)(?:(?P<lettered>{_LETTERED})|(?P<digit>[0-4])(?!\d|[.,]\d)s?{_WORD_END})"
    rf"|(?P<word>{_make_word_pattern('|'.join(_NUMBER_WORDS))})"
)
_LUNG_RADS = _compile_pattern(_NAME)
_LUNG_RADS_PREFIX = _compile_pattern(_NAME + _FILLER)
_CATEGORY_PREFIX = _compile_pattern(
    rf"(?:{_CATEGORY_WORD}|{_make_word_pattern('cat|lr')}\.?){_FILLER}"
)
_CUE = _compile_pattern(rf"{_NAME}|{_CATEGORY_WORD}")

# What shows a number to be no category.
_UNIT = (
    _make_pattern(
        "%|mm|cm|ml|mgy|msv|month|months|year|years|yr|yrs|week|weeks|day|days|pack|packs"
    )
    + _WORD_END
    # These may also be the start of a wrapped word.
    + r"|(?:mo|am|pm|hu|cc|ppd)(?!\n?[a-z])"
)
_QUANTITY = _compile_pattern(rf"[\s-]{{0,2}}(?:{_UNIT})|\s?x\s?\d")
_RANGE = _compile_pattern(rf"\s?(?:-|to|and|or|by)\s?\d[\d.]*[\s-]{{0,2}}(?:{_UNIT})")
_COUNT = _compile_pattern(
    rf"\s(?:(?!{_make_word_pattern('with|for|given|due|because|as|of|and')})[a-z-]+\s){{0,2}}"
    + _make_word_pattern("nodules|micronodules|lesions|opacities|nodes|granulomas|cysts|foci")
)
# "4 x 5 mm" and "4X5 MM", but not "4X 5 mm".
_DIMENSION = re.compile(r"4(?:\s?x\s?| X\s?|X)\d[\d.]*\s?(?i:x|[cm]m)")
_INDEX_PREFIX = _compile_pattern(
    _make_word_pattern("nodule|lesion|segment|station|type|grade|page|x|day")
    + r"\s?#?|#\s?|"
    + _make_word_pattern(
        "series|image|images|slice|se|im|nodules|agatston|agatston score|agatston score of|"
        "calcium score|calcium score of"
    )
    + r"[\s:#]{0,3}"
)
# Dates, times, UIDs and image references, but not "2/3" or "3-4".
_COMPOUND_NUMBER = re.compile(r"(?<!\d)(?![0-4][/-][0-4](?![.:/-]?\d))\d+(?:[.:/-]\d+)+")
_LIST_NUMBER = re.compile(r"(?:^|(?<=\n)|(?<=[.:] ))(\d)\n?[.)]\s(?=\S)")
_CONNECTIVE = _compile_pattern(
    _make_word_pattern("to|is|as|a|an|be|now|or|was|read|reads|becomes|remains") + r":?\s"
)

_HEDGE = _compile_pattern(
    _make_word_pattern(
        "prior|previous|previously|former|formerly|earlier|last|history|indication|comparison|was|"
        "were|from|if|unless|would|could|might|either|not|no longer|provisional|preliminary|"
        "possible|possibly|suggest|suggests|suggested|suggesting|suggestive"
    )
)
_LATER_HEDGE = _compile_pattern(
    r"\?|"
    + _make_word_pattern(
        "provisional|preliminary|previously|upgrade|upgraded|downgrade|downgraded|now|ago|last year"
    )
    + rf"|{_make_word_pattern('on|in|at')}\s(?:{_make_pattern('the')}\s)?"
    + rf"(?:{_make_word_pattern('prior|previous|last')}|(?:\d\n?){{4}}|(?:\d\n?){{1,2}}/)"
    + rf"|{_make_word_pattern('if|unless')}[^.]{{0,120}}{_make_word_pattern('otherwise')}"
)
# In characters other than white space, so that wrapping does not change it.
_MAX_LATER_HEDGE_DISTANCE = 30
# A line break ends no sentence, and neither does the period of an abbreviation.
_SENTENCE_END = re.compile(
    rf"(?P<abbreviation>(?i:{_make_word_pattern('dr|vs|cat')})\n?\.)|\.\s(?=[A-Z]|\d\n?[.)]\s)"
)
_CURRENT_HEADING = _compile_pattern(_make_word_pattern("findings|impression|conclusion") + r"\s?:")
_HISTORY_HEADING = _compile_pattern(_make_word_pattern("comparison|history|indication") + r"\s?:")
_MODIFIER = _make_word_pattern("modifier|modifiers")
_S_MODIFIER = _compile_pattern(
    rf"{_MODIFIER}\W{{0,4}}s{_WORD_END}|{_WORD_START}s\W{{0,3}}{_MODIFIER}"
)
_S_SUFFIX = _compile_pattern(rf"\n?[ /+-]?\n?s(?![\w/]|\s{_MODIFIER}|\n(?-i:[a-z]))")
_DENIAL = _compile_pattern(_make_word_pattern("no|none|not|absent|without|n/a"))


def _normalize_text(text: str) -> str:
    """Return `text` with plain characters, and one space or line feed for each run of white space."""
    text = unicodedata.normalize("NFKC", re.sub("[®™\u00ad\u200b-\u200f\u2060\ufeff]", "", text))
    text = re.sub("[\u2010-\u2015\u2212]", "-", text)
    return re.sub(r"\s+", lambda match: "\n" if "\n" in match[0] else " ", text).strip()


def _find_starts(pattern: re.Pattern[str], text: str) -> list[int]:
    return [match.start() for match in pattern.finditer(text)]


def _find_ends(pattern: re.Pattern[str], text: str) -> set[int]:
    return {match.end() for match in pattern.finditer(text)}


def _find_first(offsets: list[int], start: int, end: int) -> int | None:
    """Return the first of the sorted `offsets` in the range from `start` to `end`."""
    index = bisect.bisect_left(offsets, start)
    return offsets[index] if index < len(offsets) and offsets[index] < end else None


def _get_category(token: re.Match[str]) -> str:
    """Return a category, or "4" if its letter is missing."""
    characters = re.sub(r"[\s-]", "", token[0])
    if token["word"]:
        return _NUMBER_WORDS[characters.casefold().replace("\u0131", "i").replace("\u0307", "")]
    return token["digit"] or characters[:2].upper()


def rank_mention(category: str | None) -> int:
    """Return the urgency of `category`. A "4" without its letter ranks as 4A."""
    return rank_category("4A" if category == "4" else category)


class _ReportText:
    """A normalized text, with the offsets of everything that bears on its tokens."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEXT_LENGTH:
            raise NeedsReviewError(
                f"The report is over the limit of {MAX_TEXT_LENGTH:,} characters"
            )
        self.text = text = _normalize_text(text)
        self._cues, self._hedges = _find_starts(_CUE, text), _find_starts(_HEDGE, text)
        self._later_hedges = _find_starts(_LATER_HEDGE, text)
        self._history_headings = _find_starts(_HISTORY_HEADING, text)
        # "Prior impression:" opens no section of this report.
        hedge_ends = _find_ends(_HEDGE, text)
        self._current_headings = [
            start for start in _find_starts(_CURRENT_HEADING, text) if start - 1 not in hedge_ends
        ]
        ends = (match.end() for match in _SENTENCE_END.finditer(text) if not match["abbreviation"])
        self._sentence_starts = sorted({0, *ends, *self._current_headings, len(text) + 1})
        self._lung_rads_ends = _find_ends(_LUNG_RADS_PREFIX, text)
        self._prefix_ends = self._lung_rads_ends | _find_ends(_CATEGORY_PREFIX, text)
        self._index_ends = _find_ends(_INDEX_PREFIX, text)
        self._connective_ends = _find_ends(_CONNECTIVE, text)
        self._list_numbers = dict(self._find_list_numbers())
        self._in_prefix = self._find_covered_offsets(_LUNG_RADS_PREFIX)
        self._in_compound = self._find_covered_offsets(_COMPOUND_NUMBER)
        self.mentions = [token for token in _TOKEN.finditer(text) if self._is_mention(token)]

    def _find_covered_offsets(self, pattern: re.Pattern[str]) -> set[int]:
        return {offset for match in pattern.finditer(self.text) for offset in range(*match.span())}

    def _find_list_numbers(self) -> Iterator[tuple[int, bool]]:
        """Yield the offset of each number that may index a list item, and whether that is certain.

        It is uncertain where a wrapped sentence could equally end in that number.
        """
        previous_number, is_punctuated = 0, False
        for match in _LIST_NUMBER.finditer(self.text):
            number, start = int(match[1]), match.start()
            starts_line = start == 0 or self.text[start - 1] == "\n"
            is_prefixed = start in self._prefix_ends
            if number not in (1, previous_number + 1) or (is_prefixed and not starts_line):
                continue
            preceding = self.text[max(start - 2, 0) : start].strip()
            is_value = is_prefixed or start in self._connective_ends
            if number == 1:
                is_certain = not is_value
            else:
                is_open = is_value or is_punctuated or preceding in (":", ">")
                is_certain = preceding == "." or not is_open
            if is_certain or number == 1:
                previous_number, is_punctuated = number, number > 1 and preceding == "."
            yield start, is_certain

    def _get_sentence(self, offset: int) -> tuple[int, int]:
        index = bisect.bisect_right(self._sentence_starts, offset)
        return self._sentence_starts[index - 1], self._sentence_starts[index]

    def has_cue(self, token: re.Match[str]) -> bool:
        """Return whether the sentence of `token` speaks of Lung-RADS or of a category."""
        is_prefixed = token.start() in self._prefix_ends
        return (
            is_prefixed or _find_first(self._cues, *self._get_sentence(token.start())) is not None
        )

    def _is_mention(self, token: re.Match[str]) -> bool:
        start, end = token.span()
        if token["lettered"]:
            return start in self._prefix_ends or not _DIMENSION.match(self.text, start)
        if self._list_numbers.get(start) or start in self._in_prefix:
            return False
        if start in self._prefix_ends:
            return True
        if token["word"] and not self.has_cue(token):
            return False
        if (
            self.text[start - 1 : start].isalpha()
            or start in self._in_compound
            or start in self._index_ends
            or _QUANTITY.match(self.text, end)
        ):
            return False
        # "Changed to 3 - 6 month CT" may hold no range, nor "now 3 new nodules" a count.
        if start in self._connective_ends:
            return True
        is_range = _RANGE.match(self.text, end) and not self.has_cue(token)
        return not (is_range or _COUNT.match(self.text, end))

    def is_statement(self, token: re.Match[str]) -> bool:
        """Return whether the mention `token` is given as this scan's category, without a hedge."""
        start, end = token.span()
        if token["word"] or start not in self._lung_rads_ends or start in self._list_numbers:
            return False
        if token["digit"] and (_QUANTITY.match(self.text, end) or _COUNT.match(self.text, end)):
            return False
        sentence_start, sentence_end = self._get_sentence(start)
        if _find_first(self._hedges, sentence_start, start) is not None:
            return False
        hedge = _find_first(self._later_hedges, end, min(sentence_end, end + 200))
        if hedge and len("".join(self.text[end:hedge].split())) <= _MAX_LATER_HEDGE_DISTANCE:
            return False
        return not self._is_in_history_section(start)

    def _is_in_history_section(self, offset: int) -> bool:
        index = bisect.bisect_left(self._current_headings, offset)
        if index == len(self._current_headings):
            return False
        section_start = self._current_headings[index - 1] if index else 0
        return _find_first(self._history_headings, section_start, offset) is not None

    def has_s_modifier(self, statements: list[re.Match[str]]) -> bool:
        """Return whether one of `statements` ends in S, or a line affirms the modifier."""
        if any(
            statement[0][-1] in "sS" or _S_SUFFIX.match(self.text, statement.end())
            for statement in statements
        ):
            return True
        denials = _find_starts(_DENIAL, self.text)
        for match in _S_MODIFIER.finditer(self.text):
            start, end = self._get_sentence(match.start())
            # A denial on another line may be about something else, and dropping S lowers care.
            start = max(start, self.text.rfind("\n", start, match.start()))
            line_end = self.text.find("\n", match.end() + 3, end)
            if _find_first(denials, start, end if line_end < 0 else line_end) is None:
                return True
        return False


def has_lung_rads_name(text: str) -> bool:
    """Return whether `text` contains the name Lung-RADS."""
    return bool(_LUNG_RADS.search(_normalize_text(text)))


def find_hedge(text: str) -> str:
    """Return the first word of `text` that makes a category uncertain or historical, or ""."""
    match = _HEDGE.search(text)
    return match[0] if match else ""


def find_highest_category(text: str) -> str | None:
    """Return the most urgent category in any sentence of `text` that speaks of a category."""
    report = _ReportText(text)
    categories = (_get_category(token) for token in report.mentions if report.has_cue(token))
    return max(categories, key=rank_mention, default=None)


def read_category(text: str) -> FinalCategorySet | None:
    """Return the one category in `text`, or None if `text` gives no Lung-RADS category.

    Raise `NeedsReviewError` if there are several, or if the only one is hedged or incomplete.
    """
    report = _ReportText(text)
    cued = [token for token in report.mentions if report.has_cue(token)]
    if not (cued and (has_lung_rads_name(text) or any(token["lettered"] for token in cued))):
        return None
    categories = set(map(_get_category, cued))
    # A bare digit in a sentence about something else matters only if it could raise the category.
    highest_rank = max(map(rank_mention, categories))
    categories |= {
        category
        for token in report.mentions
        if rank_mention(category := _get_category(token)) > highest_rank or token["lettered"]
    }
    if len(categories) > 1:
        raise NeedsReviewError(
            f"The report may state several categories: {', '.join(sorted(categories))}"
        )
    (category,) = categories
    statements = [token for token in cued if report.is_statement(token)]
    if not statements or category == "4":
        raise NeedsReviewError(
            f"The report's Lung-RADS {category} is hedged or incomplete, or may be of another scan"
        )
    return FinalCategorySet.model_validate(
        {"category": category, "has_s": report.has_s_modifier(statements), "imported": True}
    )
