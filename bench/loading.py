#!/usr/bin/env python3
"""Writes a random GPTQ checkpoint of Llama-3.1-8B's shape, loads it, and prints CSV with the peak of GPU memory.

Exits 0 if the peak is under 1.15 times the packed model plus one layer in bf16. Needs 6 GB of temporary disk space.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import fusemm.torch
import torch
from model import random_model
from safetensors.torch import save_file

GROUP = 128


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


def write_checkpoint(model: Any, folder: Path) -> None:
    shards: dict[str, str] = {}
    for number, (key, parameter) in enumerate(model.named_parameters()):
        is_quantized = key.endswith("_proj.weight")
        tensors = (
            gptq_tensors(key, *parameter.shape) if is_quantized else {key: torch.ones_like(parameter, device="cpu")}
        )
        save_file(tensors, folder / f"{number}.safetensors")
        shards |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
    model.config.save_pretrained(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")

    shapes = random_model(args.layers, "meta")
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(shapes, Path(folder))
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = fusemm.torch.from_pretrained(folder)
        seconds = time.perf_counter() - start

    packed, peak = model.get_memory_footprint(), torch.cuda.max_memory_allocated()
    limit = 1.15 * packed + sum(parameter.nbytes for parameter in shapes.model.layers[0].parameters())
    print("layers,seconds,packed_gb,peak_gb,limit_gb")
    print(f"{args.layers},{seconds:.1f},{packed / 1e9:.2f},{peak / 1e9:.2f},{limit / 1e9:.2f}")
    return 0 if peak < limit else 1


if __name__ == "__main__":
    sys.exit(main())
