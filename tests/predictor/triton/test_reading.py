"""What the model reads from the IR of the kernels in `readings`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
# Triton's AMD backend imports it to look at a tensor.
pytest.importorskip("torch")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    variables = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    variables["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    command, root = (
        [sys.executable, "-m", "tests.predictor.triton.readings"],
        Path(__file__).parents[3],
    )
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, env=variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_write_is_traced_to_its_argument_or_else_may_be_anywhere(read):
    assert read["written"] == {
        "store": ["b"],
        "atomic": ["c"],
        "branch": ["b", "c"],
        "swapped in a loop": ["b", "c"],
        "swapped in a while": ["b", "c"],
        "descriptor": ["b"],
        "host descriptor": ["target"],
        "tuple": ["pair"],
        "call": ["c"],
        "offset between pointers": ["b", "c"],
        "loaded pointer": None,
        "read through a loaded pointer": ["b"],
        "assembly that stores": None,
        "assembly that computes": ["b"],
        # A kernel that asks for its warps cannot share its IR among them.
        "4 warps": [],
        "8 warps": ["c"],
    }


def test_a_products_work_is_counted_exactly(read):
    found = read["product"]
    assert (found["programs"], found["group_dots"]) == (1024, 64)
    assert found["group_cycles"] == 2 * 128 * 128 * 4096 / 4096
    assert found["loaded_bytes"] == found["prefetched_bytes"] == 2 * 256 * 4096
    assert (found["read_bytes"], found["written_bytes"]) == (4 * 4096**2, 2 * 4096**2)
    assert read["amd product"]["warp_cycles"] == 2 * 128 * 128 * 4096 / 2048


def test_masks_strides_and_alignment_change_the_traffic(read):
    assert read["low product"]["loaded_bytes"] == 2 * (32 + 128) * 4096
    # Each element of four bytes takes a sector of 32.
    assert read["strided"]["loaded_bytes"] == 8 * read["rising"]["loaded_bytes"]
    odd, even = read["odd product"], read["product"]
    assert odd["prefetched_bytes"] == 0
    assert odd["memory_instructions"] > 7 * even["memory_instructions"]


def test_loops_run_as_long_as_their_programs_arguments_and_tables_say(read):
    trips = {name: read[name]["loaded_bytes"] // 256 for name in ("while", "loaded", "unread")}
    assert trips == {"while": 10, "loaded": 2, "unread": 72}
    assert read["rising"]["loaded_bytes"] == 256 * 4.5
    assert read["guarded"]["loaded_bytes"] == 256 * (1 + 2) / 8
    assert (
        read["loaded"]["imbalance"] > 2 > read["rising"]["imbalance"] > read["while"]["imbalance"]
    )


def test_shared_memory_is_the_compilers_and_decides_what_fits(read):
    assert read["product"]["shared_bytes"] == pytest.approx(read["compiled"], rel=0.02)
    assert read["product"]["resident"] == 2
    names = ("product", "long pipeline", "amd product", "amd long pipeline")
    assert [read[name]["fits"] for name in names] == [True, False, True, False]


def test_poor_configs_are_predicted_to_be_slow(read):
    good = read["product"]["time_us"]
    # An H100 takes about 210 us.
    assert 140 < good < 420
    assert read["one warp"]["wanted_registers"] > 255
    assert min(read["tiny tiles"]["time_us"], read["one warp"]["time_us"]) > 2 * good


@pytest.mark.parametrize("how", ["computed factor", "in a branch"])
def test_shared_memory_follows_how_a_product_gets_its_factors(read, how):
    estimate, compiled = read["shared"][how]
    assert estimate == compiled


def test_sums_that_overflow_the_registers_spill_on_every_trip(read):
    crowded, spread = read["too many sums"], read["spread sums"]
    assert crowded["loop_registers"] > 1.5 * 255 > 255 > spread["wanted_registers"]
    assert crowded["time_us"] > 2 * spread["time_us"]


def test_a_mask_that_may_cut_a_vector_makes_stores_write_parts_of_sectors(read):
    whole, ragged = read["copy"], read["ragged copy"]
    # A thread holds eight elements, and stores them one by one.
    assert (whole["partial_bytes"], ragged["partial_bytes"]) == (0, 8 * ragged["stored_bytes"])
    assert ragged["time_us"] > 1.3 * whole["time_us"]


def test_loads_wait_together_unless_a_store_parts_them(read):
    assert [read[how]["waits"] for how in ("copy", "two loads", "load after a store")] == [1, 1, 2]


def test_a_sum_across_warps_meets_in_the_banks_of_shared_memory(read):
    assert read["sum of each row"]["shared_traffic"] == 0
    # Each of 128 threads writes and reads eight words, and all of a warp's lie in one bank.
    assert read["sum of each column"]["shared_traffic"] == 128 * 2 * 8 * 4 * 32
