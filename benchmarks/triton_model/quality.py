"""Scores the model's picks on libraries that it was not trained on, or trains the shipped one.

    python -m benchmarks.triton_model.quality [TABLE.jsonl.gz...] [--ship [FILE]] [--without fla]

It trains on the tables and on four of this project's kernels in data/. Each library is left out in
turn, and then those four. A score is a full search's time over the pick's, as a geometric mean in
which each kernel counts alike. Every way of picking passes over configs that fail. It needs the
tables' libraries, and no GPU.
"""

import argparse
import math
from collections import defaultdict
from hashlib import sha256

import numpy as np

from benchmarks.triton_model import table
from benchmarks.triton_model.cases import H100, TABLE, library_cases, own_cases
from benchmarks.triton_model.stand_in import pretend_h100
from tilecast.predictor.triton.correction import SHIPPED_FILE, KernelCorrection
from tilecast.predictor.triton.forecast import forecasts
from tilecast.predictor.triton.training import Timings, fit_correction

PICKS = (1, 3)
# The choice matters on a launch whose slowest config is under this share of the best's speed.
_ALIKE, _WORST = 0.9, 12


def timings_of(cases):
    kernels = {
        name: at for at, name in enumerate(dict.fromkeys((c.group, c.kernel) for c in cases))
    }
    rows = [
        (demand, time_us, call, kernels[case.group, case.kernel])
        for call, case in enumerate(cases)
        for demand, time_us in zip(case.demands, case.times_us, strict=True)
        if demand and math.isfinite(time_us)
    ]
    return Timings(*map(np.array, zip(*rows, strict=True)))


def by_model(model):
    def keys(case):
        read = [each for each in case.demands if each]
        found = iter(forecasts(read, H100, model) if read else ())
        ours = [next(found) if each else None for each in case.demands]
        return [(not each.fits, each.time_us) if each else (True, math.inf) for each in ours]

    return keys


def by_place(case):
    return range(len(case.knobs))


def by_rule(case):
    """The distance in octaves from 4 warps, 3 stages and blocks that are 64 wide."""

    def distance(name, value):
        is_block = name.lower().startswith("b") and type(value) is int
        usual = {"num_warps": 4, "num_stages": 3}.get(name, is_block and 64)
        return abs(math.log2(value / usual)) if usual and value else 0

    return [sum(distance(*knob) for knob in knobs.items()) for knobs in case.knobs]


def losses(case, order):
    """Returns ln(the best time of the first k / the best of all), for each k of `PICKS`."""
    times = np.array(case.times_us)
    if order is None:
        rng, working = np.random.default_rng(0), times[np.isfinite(times)]
        draws = rng.permuted(np.tile(working, (200, 1)), axis=1)
    else:
        keys = order(case)
        ranked = times[sorted(range(len(times)), key=keys.__getitem__)]
        draws = ranked[np.isfinite(ranked)][None]
    return [np.log(draws[:, :k].min(axis=1) / times.min()).mean() for k in PICKS]


def kernel_losses(cases, order):
    found = defaultdict(list)
    for case in cases:
        found[case.group, case.kernel].append(losses(case, order))
    return [np.mean(each, axis=0) for each in found.values()]


def held_back(cases):
    """Returns the third of each library's kernels that most formulas were written without."""
    names = defaultdict(set)
    for case in cases:
        names[case.group].add(case.kernel)
    by_hash = (sorted(each, key=lambda n: sha256(n.encode()).digest()) for each in names.values())
    return {name for each in by_hash for name in each[2::3]}


def matters(case):
    return min(case.times_us) / max(filter(math.isfinite, case.times_us)) < _ALIKE


def score(libraries, own):
    groups, cases = sorted({case.group for case in libraries}), libraries + own
    models = {
        group: by_model(fit_correction(timings_of([c for c in cases if c.group != group]), H100))
        for group in groups
    }
    without_own = by_model(fit_correction(timings_of(libraries), H100))
    orders = {"random": None, "first": by_place, "rule": by_rule}
    orders["untrained"] = by_model(KernelCorrection())
    orders["model"] = lambda case: models.get(case.group, without_own)(case)
    unseen = held_back(libraries)
    rows = {group: [case for case in libraries if case.group == group] for group in groups}
    rows["all libraries"] = libraries
    rows["studied"] = [case for case in libraries if case.kernel not in unseen]
    rows["held back"] = [case for case in libraries if case.kernel in unseen]
    rows["choice matters"] = [case for case in libraries if matters(case)]
    rows["... held back"] = [case for case in rows["held back"] if matters(case)]
    rows |= {name: [c for c in own if c.group == name] for name in sorted({c.group for c in own})}
    print(f"{'at 1 and 3':<14}kernels calls", *(f"{name:>12}" for name in orders), "worst")
    for name, chosen in rows.items():
        columns = [kernel_losses(chosen, order) for order in orders.values()]
        cells = ("{:.3f} {:.3f}".format(*np.exp(-np.mean(each, axis=0))) for each in columns)
        worst = math.exp(-max(each[0] for each in columns[-1]))
        print(f"{name:<14}{len(columns[0]):7}{len(chosen):6} ", "  ".join(cells), f"{worst:5.2f}")
    shares = np.exp(-np.array([losses(case, orders["model"]) for case in libraries]))
    print("launches under 0.9 at 1 and 3:", *(shares < _ALIKE).sum(axis=0))
    for at in shares[:, 0].argsort()[:_WORST]:
        print("{:.2f} {:.2f}".format(*shares[at]), libraries[at].kernel, libraries[at].label)


def show_noise(paths):
    """Scores a full search on half of each config's samples against the other half."""
    found = defaultdict(list)
    for launch in (each for path in paths for each in table.read(path)):
        samples = [each["times_us"] for each in launch["configs"] if "times_us" in each]
        one, other = (np.array([np.median(each[at::2]) for each in samples]) for at in (0, 1))
        found[launch["kernel"]].append(math.log(other[one.argmin()] / other.min()))
    mean = np.mean([np.mean(each) for each in found.values()])
    print(f"a full search on other samples: {math.exp(-mean):.3f}")


def compare_resources(cases):
    pairs = [p for c in cases for p in zip(c.demands, c.compiled, strict=True) if p[0]]
    estimates = {
        "shared_bytes": (lambda d: d.shared_bytes, 8192),
        "registers": (lambda d: min(d.wanted_registers, d.most_registers), 1),
    }
    for name, (estimate, floor) in estimates.items():
        if known := [(estimate(d), real[name]) for d, real in pairs if name in real]:
            ours, real = np.maximum(known, floor).T
            low, median, high = np.quantile(ours / real, (0.1, 0.5, 0.9))
            print(f"{name}, estimated / compiled: {median:.2f}, and {low:.2f} to {high:.2f} in 80%")
    limit = H100.limits.shared_bytes_per_block
    over = [(d.shared_bytes > limit, r["shared_bytes"] > limit) for d, r in pairs if r]
    if over:
        caught, missed, wrong = map(over.count, ((True, True), (False, True), (True, False)))
        print(
            f"of {len(over)} configs, too large: {caught} found, {missed} missed, {wrong} wrongly"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[TABLE])
    parser.add_argument("--problems", type=int, default=30, help="of each of the project's kernels")
    parser.add_argument("--ship", nargs="?", const=SHIPPED_FILE, help="train, and write the model")
    parser.add_argument("--without", metavar="LIBRARY", help="for --ship to leave out")
    options = parser.parse_args()
    pretend_h100()
    libraries = [case for path in options.tables for case in library_cases(path)]
    compare_resources(libraries)
    libraries, own = (
        [case for case in cases if np.isfinite(case.times_us).sum() > 1]
        for cases in (libraries, own_cases(options.problems))
    )
    if options.ship:
        cases = [case for case in libraries + own if case.group != options.without]
        fit_correction(timings_of(cases), H100).save(options.ship)
    else:
        show_noise(options.tables)
        score(libraries, own)


if __name__ == "__main__":
    main()
