"""One program gives the same bits from C++, PyTorch and JAX."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from layers import assert_same_bits, dtype_of, operands, randn
from safetensors.torch import load_file, save_file

import fusemm.torch as ft

jax = pytest.importorskip("jax")
jnp = jax.numpy
fusemm_jax = pytest.importorskip("fusemm.jax")


def dequantized(codes, scale=None):
    value = codes.astype(jnp.float32)
    if scale is None:
        return value
    for axis, count in enumerate(scale.shape):
        scale = jnp.repeat(scale, codes.shape[axis] // count, axis)
    return value * scale.astype(jnp.float32)


def layer(x, weight, bias):
    x = dequantized(*x) if len(x) > 1 else x[0]
    y = jax.lax.dot_general(x, dequantized(*weight), (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    return jnp.maximum(y + bias.astype(jnp.float32), 0).astype(jnp.bfloat16)


def parts_of(operand):
    return [operand.codes, operand.scale] if isinstance(operand, ft.Quantized) else [operand]


def to_jax(tensor, device):
    array = tensor.cpu().float().numpy().astype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))
    # The only integers here are 4-bit codes.
    return jax.device_put(array.astype(jnp.int4) if tensor.dtype == torch.int8 else array, device)


@pytest.mark.parametrize(
    "name, tokens, precision",
    [("fp8", 16, "fast"), ("fp8-rows", 160, "precise"), ("fp8-blocks", 16, "precise"), ("int4", 16, "precise")],
)
def test_same_bits(name, tokens, precision, device, tmp_path):
    if device == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("needs JAX with CUDA")
    x, weight = operands(name, (tokens, 1024), (256, 1024), device)
    bias = randn(256, device=device)
    want = ft.linear(x, ft.pack(weight, input_dtype=dtype_of(x)), bias, activation="relu", precision=precision).cpu()

    tensors = parts_of(x), parts_of(weight), bias
    arrays = jax.tree.map(lambda tensor: to_jax(tensor, jax.devices(device)[0]), tensors)
    from_jax = fusemm_jax.jit(layer, constants=1, precision=precision)(*arrays)
    assert_same_bits(torch.from_numpy(np.asarray(from_jax, np.float32).copy()).bfloat16(), want)

    (tmp_path / "layer.mlir").write_text(jax.jit(layer).lower(*arrays).as_text())
    save_file({f"arg{i}": tensor.cpu() for i, tensor in enumerate(jax.tree.leaves(tensors))}, tmp_path / "in")
    constants = [f"--constant={len(tensors[0]) + i}" for i in range(len(tensors[1]))]
    files = [tmp_path / "layer.mlir", "--inputs", tmp_path / "in", "--output", tmp_path / "out"]
    subprocess.run(
        [sys.executable, "-m", "fusemm", "run", *files, *constants, f"--accumulate={precision}", f"--device={device}"],
        check=True,
    )
    assert_same_bits(load_file(tmp_path / "out")["out0"], want)
