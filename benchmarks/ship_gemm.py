"""Retrains the H100's networks of tilecast's GEMM kernels, and keeps its other kinds as they are.

python -m benchmarks.ship_gemm [--kind KIND]

It leaves out every problem with the weights of a layer that the benchmarks score.
"""

import argparse
from collections import defaultdict
from dataclasses import replace

from benchmarks.distillation import fit_distilled
from benchmarks.real_layers import is_scored
from benchmarks.tables import DATA
from tilecast import load_hardware, load_model
from tilecast.formats.columns import Schema
from tilecast.formats.tables import read_tables
from tilecast.predictor.residual.gemm_features import kind_of
from tilecast.predictor.residual.model import ANALYTICAL
from tilecast.predictor.residual.shipped import SHIPPED_FOLDER

TABLES = ("covering", "varied", "gemm", "wide", "leading", "layers")
# The other kinds have too few problems to say where their members disagree without running them.
DISTILLED = "16-bit"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", help="Retrain only this kind of network.")
    only = parser.parse_args().kind
    hardware, path = load_hardware("h100"), SHIPPED_FOLDER / "h100.npz"
    table = read_tables([DATA / f"{name}_h100.csv.gz" for name in TABLES], Schema())
    kinds = defaultdict(list)
    for problem in (each for each in table.times if not is_scored(each)):
        kinds[kind_of(hardware, problem.variant)].append(problem)
    for kind in [only] if only else sorted(kinds):
        fit = fit_distilled if kind == DISTILLED else ANALYTICAL.fit
        new, scores, _ = fit(table.of(kinds[kind]), hardware)
        old = load_model(path)
        versions = new.provenance.after(old.provenance).kernel_version
        replace(
            old,
            networks=(*(each for each in old.networks if each.kind != kind), *new.networks),
            provenance=old.provenance._replace(kernel_version=versions),
            analytical=new.analytical,
        ).save(path)
        print(f"{kind}: {scores[1]} before, and {scores[0]} after", flush=True)


if __name__ == "__main__":
    main()
