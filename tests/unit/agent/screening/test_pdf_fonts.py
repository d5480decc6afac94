"""Text shaping for PDF documents."""

from agent.screening.exports.pdf_fonts import make_paragraph


def test_paragraph_reverses_right_to_left_name_and_keeps_comma_last():
    given_name, family_name = "\u05d3\u05d5\u05d3", "\u05d1\u05df-\u05d7\u05d9\u05d9\u05dd"
    text = make_paragraph(f"Dear {given_name} {family_name},").getPlainText()
    assert text.split() == ["Dear", family_name, given_name, ","]
