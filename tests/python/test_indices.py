"""An index out of range is an error wherever it is one in PyTorch."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import fusemm.torch as ft
import pytest
import torch
import torch.nn.functional as F
from layers import assert_same_bits, operands
from spellings import Layer

X, W = torch.randn(2, 8), torch.randn(4, 8)
CODES = torch.randint(-8, 8, (4, 8), dtype=torch.int8)
LOOKUPS = {
    "index": lambda rows: X @ W[rows].T,
    "index of codes": lambda rows: X @ (CODES[rows].float() * 0.5).T,
    "index_select": lambda rows: X @ W.index_select(0, rows).T,
    "embedding": lambda rows: F.embedding(rows, W) @ X.T,
    "gather": lambda rows: X @ W.gather(0, rows[:, None].expand(2, 8)).T,
    "take": lambda rows: W.take(rows * 8)[None] @ X,
    "index_add": lambda rows: X @ W.index_add(0, rows, X).T,
    "index_copy": lambda rows: X @ W.index_copy(0, rows, X).T,
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def compiled(model, **options):
    return torch.compile(model, backend="fusemm", fullgraph=True, options={"fallback": "eager", **options})


def assert_same_outcome(ours, theirs, *arguments):
    try:
        expected = theirs(*arguments)
    except (IndexError, RuntimeError):
        with pytest.raises((IndexError, RuntimeError), match="out of (bounds|range)"):
            ours(*arguments)
    else:
        torch.testing.assert_close(ours(*arguments), expected)


@pytest.mark.parametrize("source", ["argument", "buffer", "packed buffer"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_compiled_lookup_raises_where_pytorch_does(name, source):
    rows = torch.tensor([1, 3])
    layer = Layer(lambda self: LOOKUPS[name](self.rows), rows=rows)
    model, arguments = (LOOKUPS[name], [rows]) if source == "argument" else (layer, [])
    ours = compiled(model, pack=source == "packed buffer")
    for last in 3, 4, -1, -4, -5, 0:
        rows[1] = last
        assert_same_outcome(ours, model, *arguments)


@pytest.mark.parametrize("length", [1, 2])
def test_a_lookup_among_packed_weights_is_fused_and_checked(length, device):
    layer = Layer(lambda self, x: x @ self.w[self.rows].T, w=W, rows=torch.tensor([-1, 2][:length])).to(device)
    ours, x = compiled(layer, pack=True, strict=length > 1), X.to(device)
    torch.testing.assert_close(ours(x), layer(x))
    if device == "cpu" or length > 1:  # A single index is not packed, and so a GPU asserts it.
        layer.rows[0] = 4
        for _ in range(2):
            with pytest.raises(IndexError, match="out of bounds for a dimension of size 4"):
                ours(x)


@pytest.mark.parametrize("count", [4, 5])
def test_indices_that_the_code_spells_out_are_checked(count):
    def model(x, w):
        return x @ (w[torch.arange(2 * count) // 2].float() * 0.5).T

    ours = compiled(model, strict=True)
    for _ in range(2):
        assert_same_outcome(ours, model, X, CODES)


def test_inductor_gets_no_negative_index_that_it_would_count_from_the_end(monkeypatch):
    from torch._inductor import compile_fx

    class Reached(BaseException):
        pass

    def inner(module, *_, **__):
        raise Reached(module)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", inner)
    with pytest.raises(Reached) as caught:
        compiled(lambda w, rows: w.gather(0, rows), fallback="inductor")(W[0], torch.tensor([1]))
    (module,) = caught.value.args
    is_rows = [node.meta["val"].dtype == torch.int64 for node in module.graph.find_nodes(op="placeholder")]
    with pytest.raises(RuntimeError, match="index -2147483648 is out of bounds"):
        module(*(torch.tensor([-1]) if each else W[0] for each in is_rows))


USES = {
    "linear": lambda x, weight: ft.linear(x, weight),
    "grouped_linear": lambda x, weight: ft.grouped_linear(
        x, dataclasses.replace(weight, codes=weight.codes[None], scale=weight.scale[None], zero=None), torch.tensor([2])
    ),
    "dequantize": lambda x, weight: weight.dequantize(),
    "pack": lambda x, weight: ft.pack(weight),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("name", USES)
def test_order_is_checked_wherever_it_is_used(name, is_warm):
    x, weight = operands("int4-order", (2 + is_warm, 128), (16, 128))
    if is_warm:
        USES[name](x, weight)
    for wrong in torch.arange(128) // 64, torch.arange(1, 129), torch.arange(-1, 127):
        weight.order.numpy()[:] = wrong
        with pytest.raises(ValueError, match=f"{name}: .*order must hold each column once"):
            USES[name](x, weight)


@pytest.mark.parametrize("name", ["linear", "dequantize"])
def test_order_is_checked_in_compiled_code(name):
    x, weight = operands("int4-order", (2, 128), (16, 128))
    ours = compiled(USES[name])
    assert_same_bits(ours(x, weight), USES[name](x, weight))
    weight.order[0] = weight.order[1]
    with pytest.raises(ValueError, match="order must hold each column once"):
        ours(x, weight)


def test_a_first_call_names_a_wrong_order_on_any_device(device):
    x, weight = operands("int4-order", (7, 128), (24, 128), device)
    weight.order //= 64
    with pytest.raises(ValueError, match="order must hold each column once"):
        ft.linear(x, weight)


def test_a_gpu_checks_without_waiting(gpu):
    x, weight = operands("int4-order", (2, 128), (16, 128), gpu)

    expected, graph = ft.linear(x, weight), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ft.linear(x, weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        got = ft.linear(x, weight)
    graph.replay()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_gpu_asserts(gpu):
    """In a process of its own, since the assertion ends its CUDA context."""
    call = "compiled(F.embedding, fallback='inductor')(torch.tensor([1, -1]).cuda(), W.cuda())"
    path = [str(Path(__file__).parent), *sys.path]
    code = f"import sys; sys.path[:] = {path}; from test_indices import *; {call}; torch.cuda.synchronize()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode != 0 and "device-side assert" in done.stderr
