"""Hypothesis strategies that add words to a label or a description."""

import string

from hypothesis import strategies as st

# Each of these lowers care in a label or a description that names no nodule and no screen.
MISLEADING_WORDS = (
    *("marker", "fiducial", "iso", "low dose", "couch", "table", "wire", "artifact", "avoid"),
    *("setup", "ring", "margin", "PTV", "CTV", "+5mm", "aorta", "heart", "lung", "RUL", "rib"),
    *("oncology", "coronary", "cardiac", "trauma", "staging", "PET", "angio", "abdomen", "pelvis"),
    *("head", "spine", "biopsy", "guided", "emergency", "HRCT"),
)


@st.composite
def add_words(draw, phrases):
    """Draw one of `phrases` with other words around it, in any letter case."""
    word = st.sampled_from(MISLEADING_WORDS) | st.text(string.ascii_letters, min_size=1, max_size=8)
    before, after = (draw(st.lists(word, max_size=3)) for _ in range(2))
    separator = draw(st.sampled_from([" ", "_", ", ", "/", " - "]))
    text = separator.join([*before, draw(st.sampled_from(phrases)), *after])
    return draw(st.sampled_from([text, text.upper(), text.lower()]))
