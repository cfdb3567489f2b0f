import pytest

from tilecast import InvalidInputError
from tilecast.predictor.provenance import Provenance

OLD = Provenance("H100", "triton 3.6.0", "cold", "triton_tiled@aa triton_naive@bb")


def test_times_of_further_families_join_those_of_the_old_ones():
    newer = Provenance(compiler="triton 3.6.0", kernel_version="triton_skinny@cc triton_tiled@aa")
    assert OLD.joined(newer) == OLD._replace(
        kernel_version=f"{OLD.kernel_version} triton_skinny@cc"
    )
    assert OLD.joined(Provenance()) == Provenance().joined(OLD) == OLD.joined(OLD) == OLD


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": "H200"}, r"one device \(H100\) .* another \(H200\)"),
        ({"compiler": "triton 3.7.0"}, "one compiler"),
        ({"timing": "warm"}, "one timing"),
        (
            {"kernel_version": "triton_skinny@cc triton_naive@dd"},
            r"one kernel version \(triton_naive@bb\) .* another \(triton_naive@dd\)",
        ),
    ],
)
def test_a_mixture_is_refused(change, message):
    with pytest.raises(InvalidInputError, match=message):
        OLD.joined(OLD._replace(**change))
