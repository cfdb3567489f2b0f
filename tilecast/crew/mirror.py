"""A copy of the store for each remote worker, so that one host alone writes the real one."""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from tilecast.hardware_models.errors import InvalidInputError, warn
from tilecast.hardware_models.paths import write_atomically
from tilecast.store import transfer
from tilecast.store.folder import Store
from tilecast.store.upkeep import MODELS


class Changes(NamedTuple):
    records: list[transfer.Record]
    # The files of the store's refined models, by name.
    models: dict[str, bytes]


class Home:
    """The user's store, and all that has entered it, in order. Safe to share between threads."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._history = [Changes(_records(store, "1"), _models(store))]

    def since(self, seen: int) -> tuple[Changes, int]:
        """What a worker has yet to see, and how much it has seen then."""
        with self._lock:
            news = self._history[seen:]
        records = [record for each in news for record in each.records]
        models = {name: content for each in news for name, content in each.models.items()}
        return Changes(records, models), seen + len(news)

    def take(self, changes: Changes) -> None:
        if any(changes):
            with self._lock:
                _apply(changes, self._store)
                self._history.append(changes)


class Mirror:
    """A worker's copy, in a temporary folder."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="tilecast-")
        self.folder = Path(self._temporary.name)
        self._store, self._known = Store(self.folder), dict[str, bytes]()

    def take(self, news: Changes) -> None:
        _apply(news, self._store, published=True)
        self._known |= news.models

    def changes(self) -> Changes:
        """What the worker itself has added since the last call."""
        if records := _records(self._store, "NOT published"):
            mark = "UPDATE searches SET published = 1 WHERE NOT published"
            self._store.database.write(lambda database: database.execute(mark))
        models = dict(_models(self._store).items() - self._known.items())
        self._known |= models
        return Changes(records, models)

    def close(self) -> None:
        self._store.close()
        self._temporary.cleanup()


def _records(store: Store, where: str) -> list[transfer.Record]:
    records: list[transfer.Record] = []
    store.database.each(lambda database: records.extend(transfer.export(database, where)))
    return records


def _models(store: Store) -> dict[str, bytes]:
    files = (store.folder / MODELS).glob("[!.]*") if store.folder else ()
    return {path.name: path.read_bytes() for path in files if path.is_file()}


def _apply(changes: Changes, store: Store, published: bool = False) -> None:
    if changes.records:
        store.database.write(lambda to: transfer.insert(to, changes.records, published))
    if not (changes.models and store.folder):
        return
    try:
        (store.folder / MODELS).mkdir(parents=True, exist_ok=True)
        for name, content in changes.models.items():
            write_atomically(store.folder / MODELS / name, content)
    except (OSError, InvalidInputError) as error:
        warn(f"the refit will not outlive this run ({error}); use a writable store")
