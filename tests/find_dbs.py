"""A made-up find-db whose winners follow simple rules."""

import itertools

ALGORITHM = "miopenConvolutionFwdAlgoDirect"


def key(n=8, c=64, size=28, k=128, taps=3, stride=1, layout="NCHW", dtype="FP16", direction="F"):
    pad = taps // 2
    out = (size + 2 * pad - taps) // stride + 1
    x, y = f"{c}-{size}-{size}", f"{k}-{out}-{out}"
    first, second = (x, y) if direction == "F" else (y, x)
    layouts = layout if layout == "NCHW" else "-".join([layout] * 3)
    rest = f"{n}-{pad}x{pad}-{stride}x{stride}-1x1-0-{layouts}-{dtype}-{direction}"
    return f"{first}-{taps}x{taps}-{second}-{rest}"


def line(key, **times_ms):
    return f"{key}=" + ";".join(f"{name}:{ms},0,{ALGORITHM}" for name, ms in times_ms.items())


def lines(channels=(8, 16, 24, 32, 48, 64, 96, 128, 192, 256), sizes=(14, 28)):
    """`Winograd` always wins, but takes only 3x3 at stride 1 and 32 channels or more. Then
    `Small` wins below 100 channels and `Gemm` above. Backward data has its own two solvers."""
    for n, c, size, taps, stride in itertools.product((4, 32), channels, sizes, (1, 3), (1, 2)):
        ms = 0.01 + n * c * size**2 * taps**2 / stride**2 * 1e-8
        times = {"Small": ms * (1 if c < 100 else 2), "Gemm": ms * 1.4, "Naive": ms * 30}
        if (taps, stride) == (3, 1) and c >= 32:
            times["Winograd"] = ms / 2
        text = line(key(n, c, size, 128, taps, stride), **times)
        unfolded = 2 * c * taps**2 * (size // stride) ** 2
        yield text.replace(f"Gemm:{times['Gemm']},0", f"Gemm:{times['Gemm']},{unfolded}")
        yield line(key(n, c, size, 128, taps, stride, direction="B"), NaiveBwd=9 * ms, GemmBwd=ms)


def write(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts))
    return path
