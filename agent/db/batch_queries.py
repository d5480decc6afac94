"""Chunked `IN` queries, which load many rows without a query for each."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

K = TypeVar("K")

_MAX_KEYS_PER_QUERY = 2000


def iter_batches(keys: Collection[K]) -> Iterator[list[K]]:
    """Split `keys` into lists that are short enough for one `IN` clause."""
    key_list = list(keys)
    return (
        key_list[start : start + _MAX_KEYS_PER_QUERY]
        for start in range(0, len(key_list), _MAX_KEYS_PER_QUERY)
    )


def query_grouped_by(
    session: Session, query: Select[Any], column: InstrumentedAttribute[Any], keys: Collection[K]
) -> defaultdict[K, list[Any]]:
    """Return the rows of `query` whose `column` is in `keys`, by key and in the query's order."""
    groups = defaultdict(list)
    for batch in iter_batches(keys):
        for row in session.scalars(query.where(column.in_(batch))):
            groups[getattr(row, column.key)].append(row)
    return groups
