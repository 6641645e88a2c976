"""Checkpoints that the formats' own tools wrote, through tool_checkpoints.py. Our weights must equal the tools'."""

import json

import pytest
import torch
from fusemm.torch import from_pretrained
from tool_checkpoints import FOLDER, WRITERS, digest, projections


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.filterwarnings("ignore:.*asks for less precision")
def test_the_weights_are_those_that_the_tool_means(name):
    # The types of these tools' scales, though their configs say bfloat16.
    dtype = {"gptqmodel": torch.float16, "modelopt": torch.float32}.get(name.partition("-")[0])
    layers = projections(from_pretrained(FOLDER / name, device="cpu", dtype=dtype))
    expected = json.loads((FOLDER / name / "weights.json").read_text())
    assert {key: digest(layer.weight) for key, layer in layers.items() if hasattr(layer, "matmul")} == expected
