"""Settings from the environment, read once at the edge. Arguments take precedence."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tilecast.hardware_models.paths import user_path


class Settings(NamedTuple):
    store: Path
    cache: Path
    c_compiler: str

    @classmethod
    def from_environment(cls) -> Settings:
        store = os.environ.get("TILECAST_STORE") or platformdirs.user_data_dir("tilecast")
        cache = os.environ.get("TILECAST_CACHE") or platformdirs.user_cache_dir("tilecast")
        compiler = os.environ.get("CC", "").strip() or "cc"
        return cls(user_path(store, "the store"), user_path(cache, "the cache"), compiler)
