"""Prints a model's perplexity under each scheme of `fusemm.torch.quantize`.

    python bench/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --tokens 2048

The text is the start of Python's reference, from pydoc_data. The quantized weights run in plain float32 PyTorch, so
that only the scheme counts, and a CPU is fast enough.
"""

import argparse
import copy
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import fusemm.torch as ft
import torch
import transformers
from torch import Tensor, nn

WINDOW = 128
CASES = [
    *((scheme, None) for scheme in ("int8", "fp8-weights", "fp8-block", "fp8", "nvfp4")),
    *(("int4", 32), ("int4", 128), ("mxfp4", None)),
]
INPUTS = {"fp8": ft.Quantization(block=(1, 0)), "fp8-block": ft.Quantization(block=(1, 128))}


def perplexity(model: Any, windows: Tensor) -> float:
    return torch.stack([model(window, labels=window).loss for window in windows.split(1)]).mean().exp().item()


def in_plain_pytorch(original: Any, scheme: str, group_size: int | None) -> tuple[Any, list[str]]:
    """The model, and the names of its layers that were rounded."""
    quantized = ft.quantize(copy.deepcopy(original), scheme, group_size=group_size).float()
    plain = copy.deepcopy(original).float()
    names = [name for name, layer in quantized.named_modules() if isinstance(layer, ft.QuantizedLinear)]
    for name in names:
        layer = plain.get_submodule(name)
        layer.weight = nn.Parameter(quantized.get_submodule(name).weight.clone())
        if scheme in INPUTS:
            layer.register_forward_pre_hook(lambda _, xs: ft.quantize_tensor(xs[0], INPUTS[scheme]).dequantize())
    return plain, names


def models(original: Any) -> Iterator[tuple[str, Any]]:
    yield "unquantized", copy.deepcopy(original).float()
    for scheme, group_size in CASES:
        plain, names = in_plain_pytorch(original, scheme, group_size)
        yield scheme + (f", groups of {group_size}" if group_size else ""), plain
    for name in names:
        weight = original.get_submodule(name).weight
        plain.get_submodule(name).weight.copy_(ft.quantize_int4(weight, symmetric=False).dequantize())
    yield "quantize_int4, groups of 128", plain


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a name on the hub, of a model without experts")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(topics[name] for name in sorted(topics))[: arguments.tokens * 8].split())
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    windows = ids[: min(arguments.tokens, len(ids)) // WINDOW * WINDOW].view(-1, WINDOW).to(device)
    original: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    print(f"{arguments.model}, {windows.numel()} tokens")
    for name, model in models(original.to(device)):
        print(f"{name:30} {perplexity(model, windows):8.2f}", flush=True)


if __name__ == "__main__":
    main()
