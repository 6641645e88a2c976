#!/usr/bin/env python3
"""Continues a prompt with a language model that runs on fusemm, and reports its tokens per second."""

import argparse
import sys
import time
from typing import Any

import fusemm
import fusemm.torch
import torch
import transformers


class Clock(transformers.StoppingCriteria):
    """Notes when each token arrives, and never stops the generation."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        input_ids[0, -1].item()  # Waits for the GPU.
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def rate(self) -> float:
        """Of decoding. The first token also waits for the prompt, so it counts only if it is alone."""
        times = self.times[1:] if len(self.times) > 2 else self.times
        return (len(times) - 1) / (times[-1] - times[0])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--scheme",
        choices=["int4", "mxfp4", "nvfp4", "int8", "fp8-weights", "fp8", "fp8-block"],
        help="for a model that is not quantized yet (default: fp8)",
    )
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument("--compile", action="store_true", help="on a GPU, compile the decoding step with torch.compile")
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")
    if not arguments.prompt:
        parser.error("PROMPT is empty")
    return arguments


def generate(arguments: argparse.Namespace) -> None:
    model = fusemm.torch.from_pretrained(arguments.model, scheme=arguments.scheme)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    if arguments.chat:
        messages = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    prompt_length = inputs["input_ids"].shape[1]
    if prompt_length == 0:
        raise ValueError(f"the prompt gave no tokens: {arguments.model} may lack its tokenizer's files")

    options = {**inputs.to(model.device), "max_new_tokens": arguments.max_new_tokens, "do_sample": False}
    if arguments.compile:
        options["cache_implementation"] = "static"
        if model.device.type == "cuda":
            model.generate(**options)  # Compiles the step, which the rate should not include.
    clock = Clock()
    tokens = model.generate(**options, stopping_criteria=[clock])[0]

    print(tokenizer.decode(tokens[prompt_length if arguments.chat else 0 :], skip_special_tokens=True))
    print(f"\n{len(tokens) - prompt_length} new tokens on {model.device}, {clock.rate():.1f} tokens/s")


def main() -> int:
    arguments = parse_arguments()
    try:
        generate(arguments)
    except (OSError, ValueError, fusemm.Error) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
