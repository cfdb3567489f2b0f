"""What only a real NVIDIA GPU can show. PyTorch is the independent witness."""

import threading

import pytest

from tests.operands import assert_right, operands
from tilecast import Gemm, InvalidInputError, Selector, UnavailableError

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def selector():
    with Selector.for_device("cuda:0") as selector:
        yield selector


def random_tensors(torch, *shapes):
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def assert_close(torch, got, expected):
    torch.testing.assert_close(got.float(), expected.float(), rtol=2e-2, atol=0.25)


def test_detection_agrees_with_pytorch(selector, torch):
    properties = torch.cuda.get_device_properties(0)
    assert selector.hardware.product == properties.name
    assert selector.hardware.limits.compute_units == properties.multi_processor_count


def test_a_missing_gpu_is_named():
    with pytest.raises(UnavailableError, match="there is no cuda:99"):
        Selector.for_device("cuda:99")


def test_tunes_then_runs_on_numpy_arrays_without_pytorch(python):
    done = python(
        "-c",
        "import sys; from tilecast import *; from tests.operands import *\n"
        "s, p = Selector.for_device(), Gemm(300, 520, 1000, 'bf16')\n"
        "assert s.tune(p).source == 'measured' and s.tune(p).source == 'stored'\n"
        "arrays, expected = operands(p); assert_right(p, s.run(p, **arrays), expected)\n"
        "print(s.hardware.vendor, 'torch' in sys.modules)",
    )
    assert done.stdout.split() == ["nvidia", "False"], done.stderr


def test_a_stream_that_cannot_be_held_gives_an_error_and_no_times(python):
    done = python("-m", "tilecast", "tune", "64x64x64", "-k", "1", CUDA_LAUNCH_BLOCKING="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the stream could not be held" in done.stderr


def test_runs_on_tensors_still_being_written_on_another_stream(selector, torch):
    problem = Gemm(256, 512, 1024)
    a, b, c = random_tensors(torch, (256, 1024), (512, 1024), (256, 512))
    selector.run(problem, a=a, b=b, c=c)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        a.neg_()
    assert selector.run(problem, a=a, b=b, c=c) is c
    assert_close(torch, c, a @ b.T)


def test_runs_on_misaligned_tensors(selector, torch):
    flat = random_tensors(torch, 64 * 128 + 1, 96 * 128 + 1, 64 * 96 + 1)
    a, b, c = flat[0][1:].view(64, 128), flat[1][1:].view(96, 128), flat[2][1:].view(64, 96)
    selector.run(Gemm(64, 96, 128), a=a, b=b, c=c)
    assert_close(torch, c, a @ b.T)


def test_runs_on_the_cuda_array_interface(selector, torch):
    class Bare:
        def __init__(self, tensor):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__

    a, b, c = random_tensors(torch, (64, 128), (96, 128), (64, 96))
    selector.run(Gemm(64, 96, 128), a=Bare(a), b=Bare(b), c=Bare(c))
    assert_close(torch, c, a @ b.T)


def test_a_strided_tensor_is_refused(selector, torch):
    a, b, c = random_tensors(torch, (128, 64), (96, 128), (64, 96))
    with pytest.raises(InvalidInputError, match="a is a strided view"):
        selector.run(Gemm(64, 96, 128), a=a.T, b=b, c=c)


def test_works_from_another_thread_and_after_closing(selector):
    problem = Gemm(64, 96, 128, "bf16")
    thread = threading.Thread(target=selector.tune, args=(problem,))
    thread.start()
    thread.join()
    selector.close()
    assert selector.tune(problem).source == "stored"
    assert selector.tune(problem, refresh=True).source == "measured"
    arrays, expected = operands(problem)
    assert_right(problem, selector.run(problem, **arrays), expected)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(70_000, 32_768, 64), (70_000, 64, 32_768), (2**31 + 8, 1, 1)]
)
def test_offsets_past_two_to_the_31(selector, torch, m, n, k):
    if selector.hardware.limits.dram_bytes < 40 << 30:
        pytest.skip("needs 40 GiB on the device")
    problem = Gemm(m, n, k)
    # There may be more than two: on a GPU that other tests share, the times contradict the model.
    assert {trial.status for trial in selector.tune(problem, k=2).trials} == {"timed"}
    a, b, c = random_tensors(torch, (m, k), (n, k), (m, n))
    selector.run(problem, a=a, b=b, c=c)
    for rows in (slice(0, 300), slice(m - 300, m)):
        expected = a[rows].double() @ b.double().T
        torch.testing.assert_close(c[rows].double(), expected, rtol=1e-2, atol=1e-2 * k**0.5)
