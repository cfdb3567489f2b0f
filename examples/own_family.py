"""A kernel family of your own: a C kernel that races tilecast's on the CPU.

python examples/own_family.py
tilecast tune 64x64x256 --device cpu --family examples/own_family.py
"""

import ctypes
from types import MappingProxyType

import numpy as np

from tilecast import Family, Gemm, Selector

SOURCE = """
/* Takes ROWS rows of A at a time past each row of B, summing in WIDTH lanes. */
void dots(const float *a, const float *b, float *c, long m, long n, long k, float alpha) {
    for (long i = 0; i < m; i += ROWS)
        for (long j = 0; j < n; j++) {
            float sums[ROWS][WIDTH] = {0};
            for (long d = 0; d < k; d += WIDTH)
                for (int row = 0; row < ROWS; row++)
                    for (int lane = 0; lane < WIDTH; lane++)
                        sums[row][lane] += a[(i + row) * k + d + lane] * b[j * k + d + lane];
            for (int row = 0; row < ROWS; row++) {
                float total = 0;
                for (int lane = 0; lane < WIDTH; lane++) total += sums[row][lane];
                c[(i + row) * n + j] = alpha * total;
            }
        }
}
"""


class Dots(Family):
    name = "dots"
    on_cpu = True
    knobs = MappingProxyType({"rows": (1, 2, 4, 8), "width": (8, 16, 32)})

    def why_not(self, config, problem, hardware):
        if (problem.dtype, problem.layout, problem.batch, problem.beta) != ("fp32", "NT", 1, 0):
            return "takes one fp32 NT product, with no beta"
        if problem.m % config["rows"] or problem.k % config["width"]:
            return "rows must divide M, and width K"
        return None

    def cost_us(self, config, problem, hardware):
        """Optional. Only its order matters much: loads of B are shared among the rows."""
        return problem.flops * (1 + 1 / config["rows"]) / 30e3

    def build(self, config, problem, tools):
        defines = [f"ROWS={config['rows']}", f"WIDTH={config['width']}"]
        dots = tools.c_library(SOURCE, defines).dots
        dots.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_long] * 3 + [ctypes.c_float]
        return dots

    def launch(self, kernel, problem, buffers):
        addresses = (array.ctypes.data for array in (buffers.a, buffers.b, buffers.c))
        kernel(*addresses, problem.m, problem.n, problem.k, problem.alpha)


if __name__ == "__main__":
    problem = Gemm(64, 64, 256, "fp32")
    with Selector.for_device("cpu", store=False, families=[Dots()], isolate=True) as selector:
        for trial in selector.tune(problem).trials:
            if trial.time_us:
                print(f"{trial.time_us:8.1f} us  {trial.id}")
        a = b = np.ones((64, 256), np.float32)
        print(selector.run(problem, a=a, b=b, c=np.empty((64, 64), np.float32))[0, 0])
