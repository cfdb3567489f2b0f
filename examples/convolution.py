"""Rank a layer's three directions for an H100, then tune and run a small one on any device."""

from dataclasses import replace

import numpy as np

from tilecast import Conv, Selector

layer = Conv(32, 64, 56, 128, 3, padding=1, dtype="fp16", layout="NHWC")
for direction in ("forward", "backward_data", "backward_weights"):
    best = Selector("h100").find_best_solution(replace(layer, direction=direction))
    print(f"H100, predicted {best.predicted_us:.1f} us: {best.kernel}")

problem = Conv(2, 16, 20, 32, 3, dtype="fp32")
with Selector.for_device("auto") as selector:
    selector.tune(problem)
    for each in selector.find_best_per_family(problem):
        print(f"{selector.hardware.product}, measured {each.time_us:.1f} us: {each.kernel}")

    rng = np.random.default_rng(0)
    x, w, y = (rng.standard_normal(problem.shapes[name], np.float32) for name in "xwy")
    selector.run(problem, x=x, w=w, y=y)

patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
np.testing.assert_allclose(y, np.einsum("ncpqrs,kcrs->nkpq", patches, w), atol=1e-3)
print("The result matches numpy.")
