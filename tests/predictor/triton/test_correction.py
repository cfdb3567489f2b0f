"""Training the correction, on times from a made-up GPU whose behaviour is known."""

import io

import numpy as np
import pytest

from tilecast import load_hardware
from tilecast.predictor.model import contents_of
from tilecast.predictor.triton import training
from tilecast.predictor.triton.correction import KernelCorrection, shipped_correction
from tilecast.predictor.triton.cost import Constants, cost_of
from tilecast.predictor.triton.demand import Demand

H100 = load_hardware("h100")


def demands(seed, calls):
    """Each call has a config for each of 1 to 16 warps, and streams through memory."""
    rng, rows = np.random.default_rng(seed), []
    for programs, size in 2 ** rng.uniform((8, 12), (14, 16), (calls, 2)):
        for warps in (1, 2, 4, 8, 16):
            launch = Demand(programs, warps, 1, 32 / warps, 0, 255, 40, *[0] * 9)
            launch = launch._replace(read_bytes=programs * size, imbalance=1, waits=1)
            rows.append(launch._replace(instructions=size / warps / 32, loaded_bytes=size))
    return Demand(*np.array(rows, float).T)


def true_us(demand):
    """Its memory is slower than described, and it dislikes many warps."""
    return cost_of(demand, H100, Constants(dram_share=0.5)).total_us * demand.warps**0.2


@pytest.fixture(scope="module")
def trained():
    pytest.importorskip("sklearn")
    demand, calls = demands(0, 40), np.arange(200) // 5
    timings = training.Timings(np.array(demand).T, true_us(demand), calls, calls // 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "RECIPE", training.RECIPE._replace(members=1, most_steps=300))
        return training.fit_correction(timings, H100)


def order_error(model, demand):
    errors = np.log(model.predict(demand, H100)[0] / true_us(demand)).reshape(-1, 5)
    return errors.std(axis=1).mean()


def test_training_orders_new_calls_better(trained):
    new = demands(1, 20)
    assert order_error(trained, new) < order_error(KernelCorrection(), new) / 2


def test_a_saved_correction_predicts_the_same(trained):
    again = KernelCorrection.unpacked(*contents_of(io.BytesIO(trained.to_bytes())))
    new = demands(1, 3)
    np.testing.assert_array_equal(again.predict(new, H100), trained.predict(new, H100))


def test_the_network_is_less_sure_on_another_gpu_and_unused_on_another_vendors(trained):
    new, amd = demands(1, 3), load_hardware("mi300x")
    assert (trained.predict(new, load_hardware("h200"))[1] > trained.predict(new, H100)[1]).all()
    analytical = cost_of(new, amd, trained.constants).total_us
    np.testing.assert_array_equal(trained.predict(new, amd)[0], analytical)


@pytest.mark.parametrize("name", ["h100", "a100", "mi300x", "mi355x", "rx9070xt"])
def test_the_shipped_correction_is_near_the_time_that_memory_takes(name):
    hardware, new = load_hardware(name), demands(2, 20)
    least_us = hardware.speeds.launch_us + new.read_bytes / hardware.speeds.dram_gb_per_s / 1e3
    ratios = (shipped_correction().predict(new, hardware)[0] / least_us).reshape(-1, 5).min(axis=1)
    assert ratios.min() > 0.7 and ratios.max() < 4
