#!/usr/bin/env python3
"""Writes a random checkpoint of Llama-3.1-8B's shape, and uses it as the README does. Prints CSV.

It reports the time and the peak of GPU memory of loading, how much longer the slowest first call takes than the next,
and the tokens a second of a whole call of `generate`. It exits 0 if the peak is under 1.15 times the packed model plus
one layer in bf16. The checkpoint is GPTQ, and takes 6 GB of temporary disk space. With --scheme it is bf16, and 16 GB.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fusemm.torch
import torch
from model import random_model
from safetensors.torch import save_file

GROUP = 128
FIRST_CALLS = [(1, 5), (1, 37), (1, 130), (1, 333), (1, 1000), (1, 2500), (1, 7001), (3, 21), (8, 90), (32, 50)]
"""Requests, and the tokens of each."""
PROMPT = 1024


def gptq_tensors(key: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")

    layer = key.removesuffix("weight")
    return {
        layer + "qweight": words(columns // 8, rows),
        layer + "qzeros": words(columns // GROUP, rows // 8),
        layer + "scales": torch.full((columns // GROUP, rows), 0.002, dtype=torch.bfloat16),
        layer + "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def write_checkpoint(model: Any, folder: Path, is_gptq: bool) -> None:
    shards: dict[str, str] = {}
    for number, (key, parameter) in enumerate(model.named_parameters()):
        if is_gptq and key.endswith("_proj.weight"):
            tensors = gptq_tensors(key, *parameter.shape)
        else:
            tensors = {key: torch.empty_like(parameter, device="cuda").normal_(2 - parameter.ndim, 0.02)}
        save_file(tensors, folder / f"{number}.safetensors")
        shards |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    if is_gptq:
        model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
    model.config.save_pretrained(folder)


def seconds_of(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def generation(model: Any, batch: int, length: int, new: int, **options: Any) -> Callable[[], object]:
    tokens = torch.randint(model.config.vocab_size, (batch, length), device="cuda")
    mask = torch.ones_like(tokens)
    mask[1:, :2] = 0
    counts = {"max_new_tokens": new, "min_new_tokens": new}
    return partial(model.generate, tokens, attention_mask=mask, pad_token_id=0, **counts, **options)


def first_call_excess(model: Any) -> float:
    calls = [generation(model, batch, length, 8) for batch, length in FIRST_CALLS]
    return max(seconds_of(call) - seconds_of(call) for call in calls)


def tokens_per_second(model: Any, new: int, **options: Any) -> float:
    """The median of three calls, each with its prompt and its capture."""
    return new / statistics.median(seconds_of(generation(model, 1, PROMPT, new, **options)) for _ in range(3))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--scheme", help="round a bf16 checkpoint to it")
    parser.add_argument("--new-tokens", type=int, default=256)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    shapes = random_model(args.layers, "meta")
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shapes, Path(folder), is_gptq=args.scheme is None)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = fusemm.torch.from_pretrained(folder, scheme=args.scheme)
        seconds = time.perf_counter() - start

    packed, peak = model.get_memory_footprint(), torch.cuda.max_memory_allocated()
    limit = 1.15 * packed + sum(parameter.nbytes for parameter in shapes.model.layers[0].parameters())
    figures = {"seconds": seconds, "packed_gb": packed / 1e9, "peak_gb": peak / 1e9, "limit_gb": limit / 1e9}
    figures["first_call_excess_ms"] = first_call_excess(model) * 1e3
    figures["greedy_tokens_per_s"] = tokens_per_second(model, args.new_tokens)
    figures["sampled_tokens_per_s"] = tokens_per_second(model, args.new_tokens, do_sample=True, top_p=0.9)
    figures["eager_tokens_per_s"] = tokens_per_second(model, args.new_tokens // 4, disable_compile=True)
    print("scheme", "layers", *figures, sep=",")
    print(args.scheme or "gptq", args.layers, *(f"{figure:.2f}" for figure in figures.values()), sep=",")
    return 0 if peak < limit else 1


if __name__ == "__main__":
    sys.exit(main())
