"""PyTorch's time on rows that are not aligned, and the picks that follow from it."""

import csv
import math
import statistics

import pytest

pytest.importorskip("torch")

import torch

from tests.conftest import ROOT
from tilecast import Gemm, load_hardware
from tilecast.torch import planner, unaligned


def test_the_recorded_times_lie_within_the_stated_uncertainty():
    errors, hardware = [], load_hardware("h100")
    for row in csv.DictReader((ROOT / "data/pytorch_unaligned_h100.csv").read_text().splitlines()):
        problem = Gemm(*(int(row[size]) for size in "mnk"), row["dtype"], row["layout"])
        errors.append(math.log(unaligned.unaligned_us(problem, hardware) / float(row["time_us"])))
    assert abs(statistics.fmean(errors)) < 0.02
    assert statistics.pstdev(errors) < unaligned.UNCERTAINTY


@pytest.mark.parametrize(
    "problem",
    [
        Gemm(7, 2048, 512, "bf16"),
        Gemm(8, 2049, 512, "fp32"),
        Gemm(197, 197, 512, "bf16"),
        Gemm(8, 2049, 64, "bf16"),
        Gemm(8, 2049, 512, "bf16", batch=12),
    ],
)
def test_it_is_not_applied_beyond_what_was_timed(problem):
    assert unaligned.aligned_twin(problem) is None


def test_an_odd_vocabulary_leaves_pytorch_and_an_odd_depth_does_not(h100):
    gains = planner.current_planner().chooser(torch.device("cpu")).gains
    assert gains.predicted(Gemm(4096, 32001, 2048, "bf16")).best_first[0].gain > 3
    assert not gains.predicted(Gemm(4096, 8192, 1281, "bf16")).best_first
