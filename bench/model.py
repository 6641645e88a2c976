#!/usr/bin/env python3
"""Times one decoding step of a model of Llama-3.1-8B's shape, in bf16 and on fusemm, and prints CSV.

Every variant is the same transformers model with random weights and a static cache. Its decoder layer goes through
torch.compile in bf16, and is fused by `quantize` otherwise. The whole step, from a token to the next, is replayed as
one CUDA graph.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import fusemm.torch
import torch
import transformers
from fusemm.torch._models import attention

VARIANTS = ["bf16", "int4", "fp8", "bf16-attention", "fp8-block"]
SAMPLES, STEPS = 5, 8
ROOM = 16  # Beyond the context, for the steps of a sample.


def llama_8b(layers: int) -> Any:
    return transformers.AutoConfig.for_model(
        "llama",
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        dtype=torch.bfloat16,
    )


def random_model(layers: int, device: str) -> Any:
    torch.manual_seed(0)
    factory: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        return factory.from_config(llama_8b(layers))


def build(layers: int, variant: str, head: str | None, compiles_all: bool) -> Any:
    model = random_model(layers, "cuda").eval()
    if variant == "bf16-attention":
        attention.install(model)  # Shows how much of the gain comes from attention alone.
    if not variant.startswith("bf16"):
        fusemm.torch.quantize(model, variant, head=head, progress=False)
    elif not compiles_all:
        compile_layers(model)
    if compiles_all:
        model.compile(fullgraph=True, dynamic=False)
    return model


class OwnCache:
    """One layer's cache, whatever index is asked for."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> Any:
        return self.layer.update(keys, values)


def compile_layers(model: Any) -> None:
    """Each layer is made layer 0 of a cache of its own, or torch.compile would compile once for every index."""
    compiled = torch.compile(type(model.model.layers[0]).forward, fullgraph=True, dynamic=False)

    def forward(index: int, *args: Any, past_key_values: Any, **kwargs: Any) -> Any:
        cache = OwnCache(past_key_values.layers[index])
        return compiled(model.model.layers[index], *args, past_key_values=cache, **kwargs)

    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = 0
        layer.forward = partial(forward, index)


class Decoder:
    """A batch of requests whose caches hold `context` tokens."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        config, self.model, self.context = model.config, model, context
        self.tokens = torch.randint(config.vocab_size, (batch, 1), device=model.device)
        cache: Any = transformers.StaticCache(config, context + ROOM)
        self.cache = cache
        self.cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, model.dtype, model.device)
        for layer in self.cache.layers:
            layer.keys.normal_()
            layer.values.normal_()
        self.rewind()

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.context)

    def step(self) -> None:
        self.logits = self.model(self.tokens, past_key_values=self.cache).logits
        self.tokens.copy_(self.logits.argmax(dim=-1))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def milliseconds(decoder: Decoder) -> float:
    """The median over samples of the time of a step."""
    replay = captured(decoder.step)
    samples = []
    for _ in range(SAMPLES):
        decoder.rewind()
        replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            replay()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) * 1e3 / STEPS)
    if not decoder.logits.isfinite().all():
        raise RuntimeError("the logits are not finite")
    return statistics.median(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--head", metavar="SCHEME", help="quantize the output head too, in the quantized variants")
    parser.add_argument("--compile", action="store_true", help="compile the whole model, as generate does")
    parser.add_argument("--batch-invariant", action="store_true", help="run fusemm in that mode")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["variant", "batch", "context", "layers", "ms", "tokens_per_s", "speed_up"])
    baseline: dict[int, float] = {}
    for variant in sorted(args.variant, key=VARIANTS.index):
        torch.compiler.reset()
        model = build(args.layers, variant, args.head, args.compile)
        for batch in args.batch:
            with torch.no_grad(), fusemm.options(batch_invariant=args.batch_invariant):
                ms = milliseconds(Decoder(model, batch, args.context))
            if variant == "bf16":
                baseline[batch] = ms
            speed_up = f"{baseline[batch] / ms:.2f}" if batch in baseline else ""
            table.writerow(
                [variant, batch, args.context, args.layers, f"{ms:.3f}", f"{batch / ms * 1e3:.0f}", speed_up]
            )
            sys.stdout.flush()


if __name__ == "__main__":
    main()
