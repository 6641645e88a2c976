"""One program serves a bucket of token counts."""

import fusemm
import fusemm.torch as ft
import pytest
import torch
from fusemm import _core
from fusemm.torch import _runtime
from layers import BLOCKS, ROWS, TILES, assert_close, assert_same_bits, dtype_of, exact, finish, operands, randn

COUNTS = 130, 129, 144, 137  # Of one bucket.


@pytest.fixture
def traces(monkeypatch):
    """Lists the shape of the first result of each program that is compiled."""
    shapes, compile_trace = [], _runtime.Trace.compile

    def listed(trace):
        shapes.append(tuple(trace.graph.result_types[0][1]))
        return compile_trace(trace)

    monkeypatch.setattr(_runtime.Trace, "compile", listed)
    return shapes


@pytest.fixture
def native(device):
    with fusemm.options(backend="native" if device == "cuda" else ""):
        yield device


def first_rows(x, m):
    if isinstance(x, ft.Quantized):
        return ft.Quantized(x.codes[:m], x.scale[:m] if x.block else x.scale, block=x.block)
    return x[:m]


def test_the_tops_of_the_buckets():
    assert _runtime.token_buckets(0) == []
    assert _runtime.token_buckets(33) == [*range(1, 17), *range(18, 33, 2), 36]
    tops = _runtime.token_buckets(8192)
    assert (len(tops), tops[-2:]) == (120, [8064, 8192])
    assert _runtime.token_buckets(8193)[-1] == 8448


@pytest.mark.parametrize("name", ["bf16", "fp8-static", "fp8-rows", "fp8-blocks", "int4", "int4-order", "int4-fp8"])
def test_a_new_count_in_a_warm_bucket_traces_nothing(name, native, traces):
    x, weight = operands(name, (144, 256), (768, 256), native)
    bias, residual = randn(768, device=native), randn(144, 384, device=native)
    want = finish(exact(x) @ exact(weight).T + bias.double(), "silu", "halves") + residual.double()
    packed = ft.pack(weight, input_dtype=dtype_of(x), gate="halves")
    traces.clear()
    for m in COUNTS:
        assert_close(ft.linear(first_rows(x, m), packed, bias, activation="silu", residual=residual[:m]), want[:m])
    assert traces == [(144, 384)]


@pytest.mark.parametrize("quantize", [ROWS, BLOCKS, "static"])
def test_quantizers_and_norms_share_a_program(quantize, device, traces):
    x, weight = randn(144, 384, device=device), randn(384, device=device)
    if quantize == "static":
        quantize = ft.Quantization(scale=torch.tensor(0.02, device=device))
    for function in (lambda x: ft.quantize_tensor(x, quantize)), (lambda x: ft.rms_norm(x, weight, quantize=quantize)):
        whole = function(x)
        traces.clear()
        for m in COUNTS:
            assert_same_bits(function(x[:m]), first_rows(whole, m))
        assert traces == []


def test_all_but_the_last_dimension_count_the_tokens(native, traces):
    x, weight = randn(144, 2 * 80, device=native)[:, 80:], randn(48, 80, device=native)
    for shape in (2, 70), (1, 129), (131, 1), (12, 12):
        rows = x[: shape[0] * shape[1]].unflatten(0, shape)
        assert_close(ft.linear(rows, weight), rows.double() @ weight.double().T)
    assert traces == [(144, 48)]


@pytest.mark.parametrize("quantize", [ft.Quantization(), TILES])
def test_tokens_that_share_a_scale_get_exact_programs(quantize, device, traces):
    x = randn(144, 136, device=device)
    x[143] = 100
    for m in 2 * COUNTS:
        assert_close(ft.quantize_tensor(x[:m], quantize).dequantize(torch.float32), x[:m], 0.04)
    # The top is tried only once.
    assert [rows for rows, _ in traces] == [144, *COUNTS]


def test_rows_that_are_not_evenly_spaced_get_exact_programs(device, traces):
    for m in COUNTS:
        for x in randn(88, m, device=device).T, randn(2, m + 1, 88, device=device)[:, :m]:
            assert_close(ft.rms_norm(x), torch.nn.functional.rms_norm(x.double(), [88], eps=1e-6))
            assert traces.pop() == x.shape
    assert traces == []


def test_a_library_gets_exact_programs(gpu, traces):
    x, weight = randn(144, 96, device=gpu), randn(64, 96, device=gpu)
    with fusemm.options(backend="cublaslt"):
        for m in COUNTS:
            assert_close(ft.linear(x[:m], weight), x[:m].double() @ weight.double().T)
    assert [rows for rows, _ in traces] == [144, *COUNTS]


def test_errors_name_the_real_sizes_in_a_warm_bucket():
    x, weight, residual = randn(144, 32), randn(24, 32), randn(144, 24)
    for wide in residual, residual.T.contiguous().T:
        ft.linear(x, weight, residual=wide)
        with pytest.raises(ValueError, match=r"residual has shape \[144, 24\], but must have shape \[130, 24\]"):
            ft.linear(x[:130], weight, residual=wide)
    with pytest.raises(ValueError, match=r"\[130,\s?5\]") as error:
        ft.quantize_tensor(x[:130], ft.Quantization(scale=torch.ones(130, 5)))
    assert "144" not in str(error.value)


@pytest.mark.parametrize("has_dlpack", [True, False])
def test_an_undeclared_tensor_of_tokens_is_never_cut(has_dlpack, monkeypatch, traces):
    if not has_dlpack:
        framework = _core.Framework(torch.Tensor, None, _runtime._describe, _runtime.stream_of)
        monkeypatch.setattr(_runtime, "FRAMEWORK", framework)
    add = _runtime.dispatcher(lambda trace, x, y: [trace.input(x) + trace.input(y)], by_token=(0,))
    x = torch.randn(144, 64)
    for m in COUNTS:
        assert torch.equal(add(x[:m], x[:1])[0], x[:m] + x[:1])
    assert torch.equal(add(x, x)[0], 2 * x)
    assert traces == [(144, 64), (144, 64)]
    with pytest.raises(_core.Error):
        add(x[:130], x)


def test_a_record_knows_the_top_of_its_bucket():
    with _runtime.recording() as records:
        ft.linear(randn(2, 65, 32), randn(130, 32), residual=randn(2, 65, 130))
    shapes = [[tuple(x.shape) for x in each.trace().inputs] for each in (records[0], records[0].at_top())]
    assert shapes == [[(130, 32), (2, 65, 32), (2, 65, 130)], [(130, 32), (144, 32), (144, 130)]]
