"""Which folders are on a network file system, where SQLite's locks cannot be trusted."""

from __future__ import annotations

import os
import re
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_NETWORK_KINDS = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|gfs2|ocfs2|orangefs"
    r"|pvfs2|dvs|fuse(?!\.(fuse-overlayfs|squashfuse\w*|gocryptfs|encfs|mergerfs|lxcfs))(\..*)?"
)


def is_on_network(path: Path) -> bool:
    """It need not exist yet. Where the system does not list its mounts, none is."""
    try:
        lines = _MOUNTS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return False
    kinds = {}
    for line in lines:
        own, _, system = line.partition(" - ")
        # A space in a path is written \040. A later mount hides an earlier one.
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), own.split()[4])
        kinds[point] = system.partition(" ")[0]
    real = Path(os.path.realpath(path))
    kind = next((kinds[str(each)] for each in (real, *real.parents) if str(each) in kinds), "")
    return bool(_NETWORK_KINDS.fullmatch(kind))
