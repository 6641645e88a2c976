"""A pretrained model from the hub, or the name or folder in FUSEMM_TEST_MODEL."""

import os
import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from fusemm.torch import from_pretrained
from tiny_models import reference_of, transformers

MODEL = os.environ.get("FUSEMM_TEST_MODEL", "EleutherAI/pythia-14m")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def original():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be had: {error}")


def perplexity(model, ids):
    windows = ids[: len(ids) // 128 * 128].view(-1, 128).to(model.device)
    return torch.stack([model(batch, labels=batch).loss for batch in windows.split(4)]).mean().exp().item()


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
def test_perplexity_is_that_of_the_same_weights_in_plain_pytorch(scheme, original, device):
    """One activation that rounds to another FP8 code changes many after it. A long text averages that out."""
    count = 65536 if device == "cuda" else 1024 if scheme == "int4" else 8192
    dtype = None if device == "cuda" else torch.float32
    text = " ".join(" ".join(topics[name] for name in sorted(topics))[: count * 8].split())
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0, :count]
    model = from_pretrained(MODEL, scheme=scheme, device=device, dtype=dtype)
    ours, expected = perplexity(model, ids), perplexity(reference_of(original, model).to(device), ids)
    print(f"{scheme}, {len(ids)} tokens: {ours:.3f}, plain {expected:.3f}")
    assert ours == pytest.approx(expected, rel=0.005)


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["generate.py", *arguments])
    return runpy.run_path(ROOT / "examples" / "generate.py")["main"]()


def test_the_example_prints_text_and_its_rate(original, monkeypatch, capsys):
    assert run_example(monkeypatch, MODEL, "The United States of", "--scheme", "fp8", "--max-new-tokens", "3") == 0
    assert re.fullmatch(
        r"(?s)The United States of America.*\n3 new tokens on \S+, [\d.]+ tokens/s\n", capsys.readouterr().out
    )


def test_the_example_names_what_is_missing(tmp_path, monkeypatch, capsys):
    assert run_example(monkeypatch, str(tmp_path), "Hello") == 1
    assert "config.json" in capsys.readouterr().err
