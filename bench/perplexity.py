"""Prints a model's perplexity under each scheme of `fusemm.torch.quantize`.

    python bench/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --tokens 2048

The text is the start of Python's reference, from pydoc_data. The quantized weights run in plain float32 PyTorch, so
that only the scheme counts, and a CPU is fast enough. With --fusion, fusemm runs them instead, once with fused decoder
layers and once with the layers' own code.
"""

import argparse
import copy
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import fusemm
import fusemm.torch as ft
import torch
import transformers
from torch import Tensor, nn

WINDOW, FUSED_WINDOW = 128, 64  # Up to 64 tokens, a layer is fused as it is for decoding.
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


def compare_fusion(original: Any, scheme: str, head: str | None, windows: Tensor) -> str:
    model = ft.quantize(copy.deepcopy(original), scheme, head=head)
    layers = [name for name, text in fusemm.explain(model).modules.items() if text.startswith("project_qkv")]
    if not layers:
        raise SystemExit(f"no decoder layer is fused:\n{fusemm.explain(model)}")
    fused = perplexity(model, windows)
    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda *_: None)  # A layer with a hook runs its own code.
    unfused = perplexity(model, windows)
    return f"{scheme:12} fused {fused:8.3f}  unfused {unfused:8.3f}  {fused / unfused - 1:+.2%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a name on the hub, of a model without experts")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--fusion", nargs="+", metavar="SCHEME", help="compare fused layers with unfused ones")
    parser.add_argument("--head", metavar="SCHEME", help="with --fusion, quantize the output head too")
    arguments = parser.parse_args()
    if arguments.head and not arguments.fusion:
        parser.error("--head needs --fusion")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(topics[name] for name in sorted(topics))[: arguments.tokens * 8].split())
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[0]
    window = FUSED_WINDOW if arguments.fusion else WINDOW
    windows = ids[: min(arguments.tokens, len(ids)) // window * window].view(-1, window).to(device)
    original: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    print(f"{arguments.model}, {windows.numel()} tokens")
    original.to(device)
    for scheme in arguments.fusion or ():
        print(compare_fusion(original, scheme, arguments.head, windows), flush=True)
    for name, model in () if arguments.fusion else models(original):
        print(f"{name:30} {perplexity(model, windows):8.2f}", flush=True)


if __name__ == "__main__":
    main()
