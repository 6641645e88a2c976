"""Log-probabilities of the whole vocabulary on fixed tokens, and how far apart two engines put them."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from checkpoints import VOCABULARY

PROMPT_LENGTHS = [150, 70, 41, 33, 20, 17, *range(15, 1, -1)]


@dataclass
class Scores:
    """A row for each position."""

    prefill: np.ndarray | None
    decode: np.ndarray
    cached_tokens: int = 0


def prompts():
    choose = random.Random(0).choices
    return [{"prompt_token_ids": choose(range(3, VOCABULARY), k=length)} for length in PROMPT_LENGTHS]


def _rows(flat):
    """Without the first position. A prompt has nothing there, and the first new token comes from the prefill."""
    rows = np.full((len(flat) - 1, VOCABULARY), np.nan, np.float32)
    for row, start, end in zip(rows, flat.start_indices[1:], flat.end_indices[1:], strict=True):
        row[flat.token_ids[start:end]] = flat.logprobs[start:end]
    return rows


def score(llm, prefill=True, **options):
    """Each request may sample only one token, so that all engines decode the same text.

    vLLM reports the log-probabilities from before that restriction. The requests end one after another, so the steps
    have every batch size.
    """
    from vllm import SamplingParams

    settings = [
        SamplingParams(
            temperature=0,
            allowed_token_ids=[100 + number],
            max_tokens=3 + number,
            logprobs=VOCABULARY,
            prompt_logprobs=VOCABULARY if prefill else None,
            flat_logprobs=True,
            detokenize=False,
        )
        for number in range(len(PROMPT_LENGTHS))
    ]
    results = llm.generate(prompts(), settings, use_tqdm=False, **options)
    for result, setting in zip(results, settings, strict=True):
        assert list(result.outputs[0].token_ids) == setting.allowed_token_ids * setting.max_tokens
    return Scores(
        np.concatenate([_rows(result.prompt_logprobs) for result in results]) if prefill else None,
        np.concatenate([_rows(result.outputs[0].logprobs) for result in results]),
        sum(result.num_cached_tokens or 0 for result in results),
    )


def score_in_transformers(folder):
    """The same positions as `score`, in float32 and without an engine."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    prefill, decode = [], []
    for number, prompt in enumerate(each["prompt_token_ids"] for each in prompts()):
        with torch.no_grad():
            rows = model(torch.tensor([prompt + [100 + number] * (2 + number)])).logits[0].log_softmax(-1).numpy()
        prefill.append(rows[: len(prompt) - 1])
        decode.append(rows[len(prompt) :])
    return Scores(np.concatenate(prefill), np.concatenate(decode))


def _by_position(first, second, phase):
    differences = np.abs(getattr(first, phase) - getattr(second, phase)).mean(axis=1)
    assert np.isfinite(differences).all(), f"log-probabilities of the {phase} are missing or not finite"
    return differences


def distance(first, second, phase):
    """The mean difference at the median position. Rounding sends a few tokens to another expert, which this ignores."""
    return float(np.median(_by_position(first, second, phase)))


def worst_distance(first, second, phase):
    return float(_by_position(first, second, phase).max())
