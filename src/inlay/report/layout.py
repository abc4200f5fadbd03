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
    for node in reversed(nodes):  # A side branch sinks to where it is used, so that the first rows stay narrow.
        if readers[node] and len(makers[node]) <= len(readers[node]):
            rows[node] = max(min(rows[reader] for reader in readers[node]) - 1, rows[node])
    by_row: dict[int, list[int]] = {}
    for node in nodes:
        by_row.setdefault(rows[node], []).append(node)
    columns: dict[int, int] = {}
    for row in sorted(by_row):
        pulls = {
            node: statistics.fmean([columns.get(m, 0) for m in makers[node]] or [len(by_row[row])])
            for node in by_row[row]
        }
        columns |= {node: column for column, node in enumerate(sorted(pulls, key=pulls.__getitem__))}
    return {node: (columns[node], rows[node]) for node in nodes}
