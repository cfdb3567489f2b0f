"""Eager `tilecast.torch` against PyTorch, on models and layers that training never saw.

python -m benchmarks.torch_eager [prompts] [binaries] [models] [layers] [tuned] [--out DIR] [--tiny]

Needs an NVIDIA GPU and transformers. `--tiny` only tries the script out, on the CPU. Each part runs
in a process of its own, from empty caches, and is stopped at its time limit. One of BERT's weights,
4096x1024, has the shape of another model's that training did see.

prompts   Twelve prompts of new lengths on a six-layer Qwen2: PyTorch, `enable` and `swap_linear`.
binaries  How many of tilecast's binaries that model asks for, over lengths from 1 to 8,192.
models    Warm decoding, prefill, BERT and training, by the host's clock.
layers    Single products of every kind with no tuning, in CUDA graphs. See torch_layers.py.
tuned     Some of the bf16 ones again, after `tune`.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers import BertConfig, BertModel, Qwen2Config, Qwen2ForCausalLM

from benchmarks import torch_layers

PROMPTS = (37, 412, 90, 1500, 233, 777, 18, 3000, 640, 129, 55, 1024)
LIMITS_S = {"prompts": 20, "binaries": 15, "models": 45, "layers": 60, "tuned": 130}
ROUNDS, IMPORT_LIMIT_S = 11, 300


class Bench:
    def __init__(self, is_tiny):
        self.is_tiny = is_tiny
        self.device, self.dtype = ("cpu", torch.float32) if is_tiny else ("cuda", torch.bfloat16)

    def made(self, kind, config):
        torch.set_default_dtype(self.dtype)
        with torch.device(self.device):
            model = kind(config).eval()
        torch.set_default_dtype(torch.float32)
        return model

    def decoder(self):
        sizes = (56, 64, 1, 1000) if self.is_tiny else (3584, 18944, 6, 152064)
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
        heads = {"num_attention_heads": 28, "num_key_value_heads": 4}
        return self.made(
            Qwen2ForCausalLM, Qwen2Config(**dict(zip(names, sizes, strict=True)), **heads)
        )

    def encoder(self):
        sizes = (32, 64, 1) if self.is_tiny else (1024, 4096, 12)
        names = ("hidden_size", "intermediate_size", "num_hidden_layers")
        config = BertConfig(**dict(zip(names, sizes, strict=True)), num_attention_heads=16)
        return self.made(BertModel, config)

    def tokens(self, batch, length):
        length = length % 31 + 1 if self.is_tiny else length
        return torch.randint(0, 1000, (batch, length), device=self.device)

    def seconds(self, call, count=1):
        wait = torch.cpu.synchronize if self.is_tiny else torch.cuda.synchronize
        wait()
        began = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - began) / count


@torch.no_grad()
def prompts(bench, how):
    import tilecast.torch as tt

    model = bench.decoder()
    model(bench.tokens(1, 8))
    adopt = {"PyTorch": int, "enable": tt.enable, "swap_linear": partial(tt.swap_linear, model)}
    adopting_s = bench.seconds(adopt[how])
    each = [bench.seconds(partial(model, bench.tokens(1, length))) for length in PROMPTS]
    print(
        f"prompts, {how}: {sum(each):.3f} s, slowest {max(each):.3f} s, "
        f"after {adopting_s:.3f} s for the line itself; {summary()}"
    )


def binaries(bench):
    from tilecast import Gemm
    from tilecast.torch.planner import current_planner

    model, picks = bench.decoder(), []
    chooser = current_planner().chooser(model.lm_head.weight.device)
    linears = (each for each in model.modules() if isinstance(each, torch.nn.Linear))
    layers = {(*each.weight.shape, ("bias",) * (each.bias is not None)) for each in linears}
    for m in sorted({round(2 ** (step / 8)) for step in range(8 * 13 + 1)}):
        for n, k, epilogue in sorted(layers):
            problem = Gemm(m, n, k, bench.dtype, epilogue=epilogue)
            offers = chooser.gains.predicted(problem).best_first
            picks.append(offers[0].candidate.kernel if offers else "PyTorch")
    shares = {name: picks.count(name) for name in sorted(set(picks))}
    print(f"binaries: {len(chooser.gains.binaries)} for {len(picks)} problems; picks {shares}")


def models(bench):
    import tilecast.torch as tt

    def infer(model, x):
        with torch.no_grad():
            model(x)

    def train(model, x):
        model(x, labels=x).loss.backward()

    decoder, encoder = (tt.swap_linear(each) for each in (bench.decoder(), bench.encoder()))
    cases = {
        "decode 16x1": (decoder, infer, (16, 1)),
        "prefill 1x3000": (decoder, infer, (1, 3000)),
        "BERT 32x128": (encoder, infer, (32, 128)),
        "BERT 1x128": (encoder, infer, (1, 128)),
        "training 2x1500": (decoder, train, (2, 1500)),
    }
    # One model serves both sides, since a copy of it runs up to 4% slower with nothing swapped.
    # The control is PyTorch's layer against itself.
    classes = {"PyTorch": torch.nn.Linear, "control": torch.nn.Linear, "swap_linear": tt.Linear}
    for name, (model, step, shape) in cases.items():
        call = partial(step, model, bench.tokens(*shape))
        layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]

        def seconds(how="PyTorch", count=1, call=call, layers=layers):
            for layer in layers:
                layer.__class__ = classes[how]
            return bench.seconds(call, count)

        for _ in range(2):
            tt.enable(), seconds(count=2), tt.disable(), seconds("swap_linear", 2), tt.wait()
        stock_s = seconds(count=2)
        count = max(round((0.002 if bench.is_tiny else 0.03) / stock_s), 1)
        speeds = {"enable": [], "swap_linear": [], "control": []}
        for _ in range(ROUNDS):
            for _ in range(count):
                took = {how: seconds(how) for how in random.sample(list(classes), len(classes))}
                for how in ("swap_linear", "control"):
                    speeds[how].append(took["PyTorch"] / took[how])
            first_s = seconds(count=count)
            # Each round is a new `enable`. The steps before it settles are not timed.
            tt.enable(), seconds(count=count + 1)
            enabled_s = seconds(count=count)
            tt.disable()
            speeds["enable"].append((first_s + seconds(count=count)) / 2 / enabled_s)
        cells = (
            f"{how} {middle:.3f} (quartiles {low:.3f}, {high:.3f})"
            for how, each in speeds.items()
            for low, middle, high in [statistics.quantiles(each)]
        )
        print(f"{name}, {1e3 * stock_s:.2f} ms: {', '.join(cells)}")
    print(tt.report())


def summary():
    import tilecast.torch as tt

    return str(tt.report()).partition("\n")[0]


def take_turn(folder, imported, turn, part, *arguments):
    """One part's process. All start together, so that their imports overlap and time nothing."""
    for name in ("TILECAST_CACHE", "TILECAST_STORE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = f"{folder}/{name}"
    sys.stdout.reconfigure(line_buffering=True)
    imported.wait(IMPORT_LIMIT_S)
    turn.wait()
    part(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(LIMITS_S))
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    bench = Bench(given.tiny)
    runs = {
        "prompts": [(prompts, bench, how) for how in ("PyTorch", "enable", "swap_linear")],
        "binaries": [(binaries, bench)],
        "models": [(models, bench)],
        "layers": [(torch_layers.untimed, given.tiny, given.out / "torch_layers.csv")],
        "tuned": [(torch_layers.tuned, given.tiny, 0 if given.tiny else LIMITS_S["tuned"] - 12)],
    }
    chosen = [(part, run) for part in given.parts for run in runs[part]]
    context, started = multiprocessing.get_context("spawn"), []
    imported = context.Barrier(len(chosen) + 1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for place, (part, run) in enumerate(chosen):
            arguments = (f"{folder}/{place}", imported, turn := context.Event(), *run)
            started.append((part, turn, context.Process(target=take_turn, args=arguments)))
            started[-1][2].start()
        imported.wait(IMPORT_LIMIT_S)
        for part, turn, process in started:
            turn.set(), process.join(limit_s := LIMITS_S[part] * (10 if given.tiny else 1))
            if process.is_alive():
                print(f"{part} was stopped after {limit_s} s", flush=True)
                process.kill(), process.join()


if __name__ == "__main__":
    main()
