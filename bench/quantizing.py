#!/usr/bin/env python3
"""Runs `fusemm quantize` on random checkpoints with Llama-3.2-1B's layers, and prints CSV with its peaks of memory.

Each run has a process of its own. `imports_gb` is its resident memory before it reads anything, and `peak_gb` the
most that it ever has, mapped files included. 24 layers need 6 GB of temporary disk space.
"""

import argparse
import importlib
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from fusemm.__main__ import quantize
from safetensors.torch import save_file

SHAPE: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPE |= {"vocab_size": 128256, "tie_word_embeddings": True}


def write_checkpoint(layers: int, folder: Path) -> int:
    """One file, so that a reader that kept it mapped would show. Gives the number of weights that are quantized."""
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers)
    with torch.device("meta"):
        shapes = {key: like.shape for key, like in transformers.LlamaForCausalLM(config).named_parameters()}
    values = {shape: torch.randn(shape).mul_(0.02).bfloat16() for shape in set(shapes.values())}
    save_file({key: values[shape].clone() for key, shape in shapes.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    return sum(shape.numel() for key, shape in shapes.items() if key.endswith("_proj.weight"))


def peak_bytes() -> int:
    """`getrusage` would count the parent's memory too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(words: list[str]) -> tuple[float, float, int, int, int]:
    importlib.import_module("fusemm.torch._models.offline.job")
    imports, start, cpu_start = peak_bytes(), time.perf_counter(), time.process_time()
    if quantize(words) != 0:
        raise RuntimeError("fusemm quantize failed")
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return time.perf_counter() - start, time.process_time() - cpu_start, imports, peak_bytes(), on_gpu


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 24])
    parser.add_argument("--schemes", nargs="+", default=["int4", "fp8"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--max-shard-size", default="1GB")
    args, fresh = parser.parse_args(), multiprocessing.get_context("spawn")

    print("layers,scheme,checkpoint_gb,weights_millions,seconds,cpu_seconds,imports_gb,peak_gb,gpu_peak_gb")
    for layers in args.layers:
        with tempfile.TemporaryDirectory() as folder:
            weights = write_checkpoint(layers, Path(folder))
            size = Path(folder, "model.safetensors").stat().st_size
            for scheme in args.schemes:
                with tempfile.TemporaryDirectory() as output, ProcessPoolExecutor(1, fresh) as pool:
                    words = [folder, "--scheme", scheme, "--output", output, "--quiet", "--device", args.device]
                    wall, cpu, *peaks = pool.submit(measure, [*words, "--max-shard-size", args.max_shard_size]).result()
                row = f"{layers},{scheme},{size / 1e9:.2f},{weights / 1e6:.0f},{wall:.1f},{cpu:.1f}"
                print(row, *(f"{peak / 1e9:.2f}" for peak in peaks), sep=",", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
