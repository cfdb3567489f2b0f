"""The SQLite store of searches and their trials."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilecast.hardware_models.errors import InvalidInputError, TilecastWarning
from tilecast.kernels.trial import Trial

FILE_NAME = "tilecast.sqlite"
FORMAT_VERSION = 1

_BUSY_TIMEOUT_S = 60
_SCHEMA = (
    """CREATE TABLE searches (
        id INTEGER PRIMARY KEY,
        problem TEXT NOT NULL, device TEXT NOT NULL, compute_units INTEGER NOT NULL,
        chosen TEXT NOT NULL, compiler TEXT NOT NULL, timing TEXT NOT NULL, kernels TEXT NOT NULL,
        search TEXT NOT NULL, created_utc TEXT NOT NULL
    )""",
    "CREATE INDEX searches_by_problem ON searches (problem, device, compute_units)",
    """CREATE TABLE trials (
        search_id INTEGER NOT NULL REFERENCES searches, place INTEGER NOT NULL,
        kernel TEXT NOT NULL, config TEXT NOT NULL, status TEXT NOT NULL,
        time_us REAL, samples INTEGER NOT NULL, reason TEXT,
        PRIMARY KEY (search_id, place)
    ) WITHOUT ROWID""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_WINNERS = """
    SELECT problem, device, compute_units, chosen, compiler, timing, kernels,
           search, created_utc, kernel, config, time_us, samples
    FROM searches JOIN trials ON search_id = id AND place = 0
    WHERE typeof(time_us) = 'real' AND time_us > 0"""
_UNDER = "device = ? AND compute_units = ? AND compiler = ? AND timing = ? AND kernels = ?"
_TIMED_TRIALS = f"""
    SELECT problem, kernel, config, time_us FROM searches JOIN trials ON search_id = id
    WHERE {_UNDER} AND status = 'timed' AND typeof(time_us) = 'real'
        AND time_us BETWEEN 1e-6 AND 1e15"""


class Conditions(NamedTuple):
    """Times that share all of this can be compared, and trained on together."""

    device: str
    compute_units: int
    compiler: str
    timing: str
    kernels: str


class Key(NamedTuple):
    """A stored time is a hit only if all of this matches."""

    problem: str
    device: str
    compute_units: int
    # A digest of the candidates, where the caller chose them: a winner among a few must not
    # answer for the whole catalogue.
    chosen: str
    compiler: str
    timing: str
    kernels: str

    @property
    def question(self) -> tuple[object, ...]:
        """What was asked, leaving out what an upgrade changes."""
        return self[:4]

    @property
    def conditions(self) -> Conditions:
        return Conditions(*self[1:3], *self[4:])


class Winner(NamedTuple):
    key: Key
    search: str
    created_utc: str
    kernel: str
    config: dict[str, int]
    time_us: float
    samples: int


class Store:
    """Trouble with the disk warns and never fails a call: results then stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        if folder and os.path.isfile(folder):
            raise InvalidInputError(f"the store {folder} is a file; give a folder")
        self._path = folder / FILE_NAME if folder else None
        self._lock = threading.Lock()
        self._disk: sqlite3.Connection | None = None
        self._memory: sqlite3.Connection | None = None

    def winners(self, key: Key | None = None) -> list[Winner]:
        """Newest first: all of them, or those for the key's question."""
        where = (
            " AND problem = ? AND device = ? AND compute_units = ? AND chosen = ?" if key else ""
        )
        query, values = f"{_WINNERS}{where} ORDER BY id DESC", key.question if key else ()
        return [winner for row in self._rows(query, values) if (winner := _winner(row))]

    def timed_trials(self, conditions: Conditions) -> list[tuple[str, str, str, float]]:
        """Each one's problem, kernel, config and time."""
        return self._rows(_TIMED_TRIALS, conditions)

    def problem_count(self, conditions: Conditions) -> int:
        return len(self._rows(f"SELECT DISTINCT problem FROM searches WHERE {_UNDER}", conditions))

    def _rows(self, query: str, values: Sequence[object]) -> list[Any]:
        rows: list[Any] = []

        def read(database: sqlite3.Connection) -> None:
            rows.extend(database.execute(query, values).fetchall())

        with self._lock:
            if self._memory:
                read(self._memory)
            # Reading alone never creates a store.
            if self._disk or (self._path and os.path.exists(self._path)):
                self._on_disk(read, "its results are not used")
        return rows

    def add(self, key: Key, search: str, trials: Sequence[Trial]) -> None:
        """`trials` begins with the winner. Their predicted times are not stored."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        rows = [
            (place, t.kernel, json.dumps(t.config), t.status.value, t.time_us, t.samples, t.reason)
            for place, t in enumerate(trials)
        ]

        def write(database: sqlite3.Connection) -> None:
            with database:
                insert = "INSERT INTO searches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
                search_id = database.execute(insert, (*key, search, now)).lastrowid
                insert = "INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
                database.executemany(insert, ((search_id, *row) for row in rows))

        with self._lock:
            loss = "the result will not outlive this process; use a writable folder with room"
            if not self._on_disk(write, loss):
                self._memory = self._memory or _connect(":memory:")
                write(self._memory)

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _on_disk(self, action: Callable[[sqlite3.Connection], None], loss: str) -> bool:
        """Whether it was done. A damaged file is set aside, and a new one takes its place."""
        if (path := self._path) is None:
            return False
        try:
            if self._disk is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._disk = _connect(path)
            action(self._disk)
            return True
        except (sqlite3.DatabaseError, OSError) as error:
            self._disconnect()
            damaged = getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
            aside = _set_aside(path) if damaged else None
            outcome = f"it is kept as {aside.name}, and a new one begins" if aside else loss
            warnings.warn(f"cannot use {path} ({error}): {outcome}", TilecastWarning, stacklevel=1)
            return aside is not None and self._on_disk(action, loss)

    def _disconnect(self) -> None:
        if self._disk:
            self._disk.close()
        self._disk = None


def _connect(path: Path | str) -> sqlite3.Connection:
    # The default journal, and not WAL, so that a read-only folder can still be read.
    database = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
    try:
        if _version(database) == 0:
            with database:
                database.execute("BEGIN IMMEDIATE")
                # Another process may have made the tables while this one waited for the lock.
                for statement in _SCHEMA if _version(database) == 0 else ():
                    database.execute(statement)
        if (version := _version(database)) != FORMAT_VERSION:
            raise InvalidInputError(
                f"the store {path} has format {version} and this tilecast reads "
                f"{FORMAT_VERSION}; upgrade tilecast, or use another folder"
            )
    except BaseException:
        database.close()
        raise
    return database


def stored_config(text: str) -> dict[str, int] | None:
    """None for one that was edited into nonsense."""
    try:
        return {knob: int(value) for knob, value in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return None


def _winner(row: Sequence[Any]) -> Winner | None:
    *key, search, created_utc, kernel, text, time_us, samples = row
    if (config := stored_config(text)) is None:
        return None
    return Winner(Key(*key), search, created_utc, kernel, config, time_us, samples)


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _set_aside(path: Path) -> Path | None:
    try:
        return path.rename(path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
    except OSError:
        return None
