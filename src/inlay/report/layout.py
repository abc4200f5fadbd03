"""Lay a graph out in rows, from its inputs down, in time linear in its size."""

import statistics
from collections.abc import Sequence


def lay_out(nodes: Sequence[int], edges: Sequence[tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """A column and a row for each node. `nodes` come after all that they read."""
    makers: dict[int, list[int]] = {node: [] for node in nodes}
    readers: dict[int, list[int]] = {node: [] for node in nodes}
    for maker, reader in edges:
        makers[reader].append(maker)
        readers[maker].append(reader)

    rows: dict[int, int] = {}
    for node in nodes:
        rows[node] = max((rows.get(maker, 0) + 1 for maker in makers[node]), default=0)
    # A side branch sinks to where it is used, so that the first rows stay narrow.
    for node in reversed(nodes):
        if readers[node] and len(makers[node]) <= len(readers[node]):
            first_use = min(rows[reader] for reader in readers[node])
            rows[node] = max(first_use - 1, rows[node])

    by_row: dict[int, list[int]] = {}
    for node in nodes:
        by_row.setdefault(rows[node], []).append(node)

    # Within its row, a node lies as near as it can to those that it reads. One that reads none goes to the right.
    columns: dict[int, int] = {}
    for row in sorted(by_row):
        wanted_columns: dict[int, float] = {}
        for node in by_row[row]:
            if makers[node]:
                wanted_columns[node] = statistics.fmean([columns.get(maker, 0) for maker in makers[node]])
            else:
                wanted_columns[node] = len(by_row[row])
        for column, node in enumerate(sorted(wanted_columns, key=wanted_columns.__getitem__)):
            columns[node] = column
    return {node: (columns[node], rows[node]) for node in nodes}
