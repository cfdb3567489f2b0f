import sqlite3
from contextlib import closing

import pytest

from tilecast.store import index as index_module
from tilecast.store.entries import Entry, Key, Row
from tilecast.store.folder import Store
from tilecast.store.index import ProblemIndex
from tilecast.store.schema import FILE_NAME


def add(store, problem):
    key = Key(problem, "cpu", 1, "", "cc", "warm", "k@1")
    store.add(Entry(key, "guided", "", Row("k", {}, "timed", 1.0, 1, None, None, None)))


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(index_module, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize("on_disk", [True, False])
def test_what_this_process_stores_is_known_at_once(tmp_path, clock, on_disk):
    store = Store(tmp_path if on_disk else None)
    index = ProblemIndex(store.database, ["frozen"])
    assert index.lacks("a") and not index.lacks("frozen")
    add(Store(tmp_path) if on_disk else store, "a")
    assert not index.lacks("a") and index.lacks("b")


def test_a_large_store_lacks_nothing_until_it_has_all_been_read(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "_SEARCHES_AT_ONCE", 3)
    store = Store(tmp_path)
    for problem in "abcdef":
        add(store, problem)
    index = ProblemIndex(store.database)
    assert [index.lacks("z") for _ in range(4)] == [False, False, True, True]
    assert not any(map(index.lacks, "abcdef"))


def test_another_process_s_search_is_found_even_under_an_id_that_was_used(tmp_path, clock):
    store = Store(tmp_path)
    for problem in "abc":
        add(store, problem)
    index = ProblemIndex(store.database)
    assert index.lacks("d")
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as other, other:
        other.execute("DELETE FROM searches WHERE problem = 'c'")
        other.execute("UPDATE searches SET problem = 'd', uid = 'new' WHERE problem = 'b'")
    clock[0] += 0.006
    assert not index.lacks("d") and not index.lacks("d") and index.lacks("e")
