"""One program, accumulation mode and tuning record give the same bits from C++, PyTorch and JAX."""

import json
import subprocess
import sys

import fusemm
import fusemm.torch as ft
import numpy as np
import pytest
import torch
from layers import assert_same_bits, dtype_of, operands, randn
from safetensors.torch import load_file, save_file
from spellings import BF16, E4M3, GROUP, Layer, codes, fp8, half, scales

jax = pytest.importorskip("jax")
jnp = jax.numpy
fusemm_jax = pytest.importorskip("fusemm.jax")

M, N, K = 24, 384, 2048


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


def command(*arguments):
    done = subprocess.run([sys.executable, "-m", "fusemm", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    command("run", *files, *constants, f"--accumulate={precision}", f"--device={device}")
    assert_same_bits(load_file(tmp_path / "out")["out0"], want)


def fp8_in_jax(x, w, sx, sw, bias):
    y = jnp.dot(x, w.T, preferred_element_type=jnp.float32) * sx * sw + bias.astype(jnp.float32)
    y = jax.nn.relu(y)
    return y, jnp.clip(y * 64, -448, 448).astype(jnp.float8_e4m3fn), y.max()


def fp8_in_torch(self, x):
    y = (torch._scaled_mm(x, self.arg1.T, self.arg2, self.arg3, out_dtype=torch.float32) + self.arg4).relu()
    return y, (y * 64).clamp(-448, 448).to(E4M3), y.max()


def int4_in_jax(x, w, scale):
    return (jnp.dot(x, (w.astype(x.dtype) * jnp.repeat(scale, GROUP, axis=1)).T, precision="high"),)


def int4_in_torch(self, x):
    return (x @ (self.arg1.to(BF16) * self.arg2.repeat_interleave(GROUP, dim=1)).T,)


def fp8_case():
    tensors = fp8(M, K), fp8(N, K), torch.tensor(1 / 50), torch.tensor(1 / 2200), half(N)
    return fp8_in_jax, fp8_in_torch, tensors, (1,)


def int4_case():
    tensors = half(M, K), codes(-8, 7, N, K), scales(N, K // GROUP, mean=1 / 200, dtype=BF16)
    return int4_in_jax, int4_in_torch, tensors, (1, 2)


def bits_of(results):
    return [
        result.cpu().flatten().view(torch.uint8).numpy().tobytes()
        if isinstance(result, torch.Tensor)
        else np.asarray(result).tobytes()
        for result in results
    ]


@pytest.mark.parametrize(("case", "precision"), [(fp8_case, "fast"), (fp8_case, "precise"), (int4_case, "precise")])
def test_same_bits_from_torch_compile_and_a_tuning_record(case, precision, device, tmp_path, monkeypatch):
    if device == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("needs JAX for the GPU")
    monkeypatch.setenv("FUSEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    in_jax, in_torch, tensors, constants = case()
    named = {f"arg{index}": tensor for index, tensor in enumerate(tensors)}
    with jax.default_device(jax.devices(device)[0]):
        arrays = [to_jax(tensor, jax.devices(device)[0]) for tensor in tensors]
        program = tmp_path / "program.mlir"
        program.write_text(jax.jit(in_jax).lower(*arrays).as_text())
        flags = [program, "--accumulate", precision, *(f"--constant={index}" for index in constants)]
        if device == "cuda":
            command("tune", *flags)

        save_file(named, tmp_path / "in")
        command("run", *flags, "--device", device, "--inputs", tmp_path / "in", "--output", tmp_path / "out")
        from_cpp = [tensor for _, tensor in sorted(load_file(tmp_path / "out").items())]
        assert from_cpp[0].float().std() > 0.1

        function = fusemm_jax.jit(in_jax, constants=constants, precision=precision)
        assert bits_of(function(*arrays)) == bits_of(from_cpp)

    x, layer = named.pop("arg0").to(device), Layer(in_torch, **named).to(device)
    torch.compiler.reset()
    options = {"pack": True, "precision": precision, "fallback": "eager"}
    compiled = torch.compile(layer, backend="fusemm", options=options)
    assert bits_of(compiled(x)) == bits_of(from_cpp)

    if device == "cuda" and precision == "precise":
        (step,) = json.loads(command("explain", *flags, "--json"))["steps"]
        assert step["tuned"]
        for explanation in (fusemm.explain(function, *arrays), fusemm.explain(compiled, x)):
            assert [(each["kernel"], each["tuned"]) for each in explanation.steps] == [(step["kernel"], True)]
