"""Inserts many rows while holding the interpreter as little as possible.

The writer shares the interpreter with the request loop. SQLAlchemy's own bulk insert builds a mapping
for each row, and the driver's gives the interpreter up and waits for it again after each.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from sqlalchemy import Column, Connection

ROWS_PER_STATEMENT = 256  # a fraction of a millisecond to bind, and far under any limit on parameters


def insert_new(connection: Connection, columns: Sequence[Column[Any]], rows: Sequence[Sequence[Any]]) -> int:
    """Insert the rows whose first column, a unique one, is not stored yet. Returns their number."""
    dialect, width = connection.dialect, len(columns)
    marks = ",".join(["?" if dialect.paramstyle == "qmark" else "%s"] * width)
    converters = [column.type.dialect_impl(dialect).bind_processor(dialect) for column in columns]
    inserted = 0
    for start in range(0, len(rows), ROWS_PER_STATEMENT):
        chunk = rows[start : start + ROWS_PER_STATEMENT]
        values = list(chain.from_iterable(chunk))
        for index, convert in enumerate(converters):
            if convert:
                values[index::width] = map(convert, values[index::width])
        statement = (
            f"INSERT INTO {columns[0].table.name} ({','.join(column.name for column in columns)}) "
            f"VALUES {','.join([f'({marks})'] * len(chunk))} ON CONFLICT ({columns[0].name}) DO NOTHING"
        )
        inserted += connection.exec_driver_sql(statement, tuple(values)).rowcount
    return inserted
