"""`ProblemIndex`: which problems a store has, in memory, so that a miss needs no query."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from time import monotonic

from tilecast.store.folder import Database

_NEWER = """SELECT id, CAST(uid AS BLOB), CAST(problem AS BLOB) FROM searches
    WHERE id >= ? ORDER BY id LIMIT ?"""
# A large store is read over many lookups, so that none of them waits long.
_SEARCHES_AT_ONCE = 256
# What another process stores is noticed after at most this long.
_FRESH_S = 5e-3


class ProblemIndex:
    """It may keep a problem that has been deleted, which only costs a query."""

    def __init__(self, database: Database, others: Iterable[str] = ()) -> None:
        """`others` are the keys of problems that have results elsewhere."""
        self._database, self._problems = database, {each.encode() for each in others}
        # For each connection, the id and the uid of the last search that was read.
        self._last: dict[sqlite3.Connection, tuple[int, bytes]] = {}
        self._fresh_until, self._writes = 0.0, -1

    def lacks(self, problem_key: str) -> bool:
        """Whether the problem is known to have no result, on any device."""
        if (key := problem_key.encode()) in self._problems:
            return False
        if self._writes == Database.writes and monotonic() < self._fresh_until:
            return True
        return self._read_on() and key not in self._problems

    def _read_on(self) -> bool:
        """Takes in some more searches, and returns whether it has them all."""
        started, writes, behind = monotonic(), Database.writes, []

        def read(connection: sqlite3.Connection) -> None:
            last = self._last.pop(connection, None)
            rows = connection.execute(
                _NEWER, (last[0] if last else 0, _SEARCHES_AT_ONCE)
            ).fetchall()
            self._problems.update(problem for _, _, problem in rows)
            # Ids are used again once the last search is deleted, so then it starts again.
            is_lost = last and not (rows and rows[0][:2] == last)
            if rows and not is_lost:
                self._last[connection] = rows[-1][:2]
            behind.append(is_lost or len(rows) == _SEARCHES_AT_ONCE)

        self._database.each(read)
        if not any(behind):
            self._fresh_until, self._writes = started + _FRESH_S, writes
        return not any(behind)
