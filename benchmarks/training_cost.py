"""The time and memory of `tilecast train`, on gemm_h100 and on multiples of it.

python -m benchmarks.training_cost

The larger tables repeat its rows under other values of M. They serve for cost alone.
"""

from __future__ import annotations

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import DATA


def multiplied(copies: int, path: Path) -> int:
    header, *rows = gzip.decompress((DATA / "gemm_h100.csv.gz").read_bytes()).decode().splitlines()
    with path.open("w") as file:
        print(header, file=file)
        for copy in range(copies):
            for m, _, rest in (row.partition(",") for row in rows):
                print(f"{int(m) + copy},{rest}", file=file)
    return copies * len(rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        table, model = Path(folder, "table.csv"), Path(folder, "model.npz")
        for copies in (1, 3, 10):
            rows = multiplied(copies, table)
            command = ["-m", "tilecast", "train", table, "--hardware", "h100", "-o", model]
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("training failed")
            seconds, megabytes = time.perf_counter() - start, usage.ru_maxrss / 1024
            print(
                f"{rows:>9,} rows: {seconds:5.1f} s, {megabytes:5.0f} MiB at the peak", flush=True
            )


if __name__ == "__main__":
    main()
