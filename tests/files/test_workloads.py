import pytest

from tilecast import Gemm, InvalidInputError
from tilecast.files.workloads import read_workload


def read(tmp_path, text):
    (tmp_path / "shapes").write_text(text, newline="")
    return list(read_workload(tmp_path / "shapes", "bf16", "NT").counts)


@pytest.mark.parametrize(
    "text",
    [
        "M,N,K\n1,64,32\n8,64,128\n1,64,32\n",
        "\ufeffMy layers\r\nk;n;m;name\r\n32;64;1;a\r\n\r\n128;64;8;b\r\n",
        "1,64,32\n8,64,128",
        "# decode\n1x64x32\n\n8 X 64 X 128  # prefill\n",
        "1\t64\t32\n8 64 128\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_written(tmp_path, text):
    assert read(tmp_path, text) == [Gemm(1, 64, 32, "bf16"), Gemm(8, 64, 128, "bf16")]


def test_a_rows_own_dtype_layout_and_batch_stand(tmp_path):
    text = "m,n,k,dtype,layout,batch\n1,2,3,torch.float16,tn,4\n1,2,3,,,\n"
    assert read(tmp_path, text) == [Gemm(1, 2, 3, "fp16", "TN", 4), Gemm(1, 2, 3, "bf16")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no problem"),
        ("1,2,3,4\n", "line 1: 4 cells under 3 columns"),
        ("m,n,k\n1,2,3\n1,0,3\n", "line 3: n is '0'"),
    ],
)
def test_a_broken_list_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(InvalidInputError, match=message):
        read(tmp_path, text)
