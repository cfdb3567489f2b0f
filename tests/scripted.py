"""A device whose kernels take whatever time, and fail in whatever way, a test says."""

import itertools
from contextlib import contextmanager

import numpy as np

from tilecast import Model, Selector, load_hardware
from tilecast.bench.runtime import Setup
from tilecast.predictor.correction import WIDTHS
from tilecast.predictor.network import Network, Uncertainty
from tilecast.predictor.ranker import analytical_signature


def flat_model(uncertainty, hardware=None):
    """The analytical model, at any size, and as sure as a test says."""
    hardware = hardware or load_hardware("h100")
    weights = tuple(np.zeros((1, *shape), np.float32) for shape in itertools.pairwise(WIDTHS))
    biases = tuple(np.zeros((1, width), np.float32) for width in WIDTHS[1:])
    anywhere, doubt = np.full(WIDTHS[0], 1e3, np.float32), Uncertainty(uncertainty**2)
    networks = tuple(
        Network(weights, biases, -anywhere, anywhere, np.zeros(0, int), doubt, kind)
        for kind in ("16-bit", "16-bit unaligned", "32-bit", "no matrix unit")
    )
    return Model(hardware.name, networks=networks, analytical=analytical_signature(hardware))


class ScriptedRuntime:
    is_real = True

    def __init__(self, hardware="h100", time=None, compiles=None, checks=None, **setup):
        self.hardware = load_hardware(hardware) if isinstance(hardware, str) else hardware
        self.setup = Setup("scripted", 132, "compiler 1", "script")._replace(**setup)
        self.time = time or (lambda candidate: 10.0)
        self.compiles = compiles or (lambda candidate: None)
        self.check = checks or (lambda candidate: None)
        self.batches, self.sampled, self.ran = [], [], []

    @property
    def built(self):
        return [candidate for batch in self.batches for candidate in batch]

    def selector(self, **options):
        """Unless a test gives a model, no scripted time surprises it."""
        vague = flat_model(100) if self.hardware == load_hardware("h100") else "none"
        return Selector._over(self, **{"model": vague} | options)

    def build(self, problem, candidates, to_test):
        self.batches.append(list(candidates))
        return {each: failure for each in candidates if (failure := self.compiles(each))}

    @contextmanager
    def testbed(self, problem):
        yield self

    def sample(self, candidates):
        self.sampled += candidates
        return [self.time(candidate) for candidate in candidates]

    def run(self, problem, candidate, operands):
        self.ran.append(candidate)

    def close(self):
        pass


def ranked(problem, hardware="h100"):
    solutions = Selector(hardware, model="none").find_all_solutions(problem)
    return [solution.candidate for solution in solutions]
