"""Formats a count with its noun."""


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1,200 studies"."""
    if count == 1:
        return f"{count:,} {noun}"
    if noun.endswith("y") and not noun.endswith("ay"):
        return f"{count:,} {noun[:-1]}ies"
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'}"
