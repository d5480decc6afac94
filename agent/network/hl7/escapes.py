"""Decodes HL7 v2 escape sequences without dropping any text."""

import re

_LINE_BREAK = re.compile(r"\.(br|ce|sp ?\+?\d{0,4})", re.IGNORECASE)
_INDENT = re.compile(r"\.(in|ti|sk) ?[+-]?\d{0,4}", re.IGNORECASE)
# Highlighting, word wrap modes and character set switches.
_INVISIBLE = re.compile(r"[HN]|\.[fF][iI]|\.[nN][fF]|C[0-9A-F]{4}|M[0-9A-F]{4}([0-9A-F]{2})?")
_HEXADECIMAL = re.compile(r"X((?:[0-9A-Fa-f]{2})+)")


def unescape_text(value: str, separators: str, escape_character: str, encoding: str) -> str:
    """Return `value` with each standard escape sequence decoded, and everything else unchanged.

    `separators` holds the field, repetition, component and subcomponent separators. `encoding`
    applies to hexadecimal sequences. A sequence may contain line feeds, since senders wrap text
    after escaping it. An `escape_character` that opens no standard sequence is literal text.
    """
    delimiters = dict(zip("FRSTE", separators + escape_character, strict=True))
    parts = value.split(escape_character)
    output, index = [parts[0]], 1
    while index < len(parts):
        is_closed = index + 1 < len(parts)
        sequence = parts[index].replace("\n", "")
        decoded = _decode_sequence(sequence, delimiters, encoding) if is_closed else None
        if decoded is None:
            output += [escape_character, parts[index]]
            index += 1
        else:
            output += [decoded, parts[index + 1]]
            index += 2
    return re.sub(r"\r\n?", "\n", "".join(output)).replace("\0", "")


def _decode_sequence(sequence: str, delimiters: dict[str, str], encoding: str) -> str | None:
    if match := _HEXADECIMAL.fullmatch(sequence):
        content = bytes.fromhex(match[1])
        try:
            return content.decode(encoding)
        except UnicodeDecodeError:
            return content.decode("latin-1")
    for pattern, replacement in ((_LINE_BREAK, "\n"), (_INDENT, " "), (_INVISIBLE, "")):
        if pattern.fullmatch(sequence):
            return replacement
    return delimiters.get(sequence)
