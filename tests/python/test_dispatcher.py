"""The cache of programs, and the two ways in which tensors reach it."""

from concurrent.futures import ThreadPoolExecutor

import fusemm
import fusemm.torch as ft
import pytest
import torch
from fusemm import _core, _warm_up
from fusemm.torch import _runtime
from layers import assert_same_bits, operands, randn


@pytest.fixture(params=["DLPack", "Python"])
def scale(request, monkeypatch):
    """x * factor, which lists the factors that it was built for."""
    monkeypatch.setattr(_runtime, "PROGRAMS_PER_OPERATOR", 3)
    if request.param == "Python":
        monkeypatch.setattr(
            _runtime, "FRAMEWORK", _core.Framework(torch.Tensor, None, _runtime._describe, _runtime.stream_of)
        )

    def build(trace, x, factor):
        call.built.append(factor)
        return [trace.input(x) * factor]

    def call(x, factor=2):
        assert torch.equal(run(x, factor)[0], x * factor)

    call.built, run = [], _runtime.dispatcher(build)
    return call


def test_a_program_is_built_once_for_each_kind_of_tensor(scale, device):
    base = torch.arange(64.0, device=device)
    square = base[:16].view(4, 4)
    for count, x in enumerate([square, square.T, base[1:17].view(4, 4), square.half(), base[:16]], 1):
        scale(x)
        scale(x)
        assert len(scale.built) == count
    scale(base[16:32])
    assert len(scale.built) == 5


def test_the_program_used_longest_ago_is_dropped(scale, device):
    for factor in 1, 2, 3, 1, 4, 1, 3, 2:
        scale(torch.ones(4, device=device), factor)
    assert scale.built == [1, 2, 3, 4, 2]


def test_options_are_part_of_the_key(scale):
    for _ in range(2):
        scale(torch.ones(4))
        with fusemm.options(overlap=False):
            scale(torch.ones(4))
    assert len(scale.built) == 2


def test_threads_share_a_cache_that_keeps_dropping(scale, device):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: scale(torch.ones(100, device=device), i % 5), range(100)))
    assert set(scale.built) == set(range(5))


def test_warm_up_computes_nothing_and_leaves_no_trace(device):
    x, weight = operands("int4", (40, 128), (64, 128), device)
    want, seen = ft.linear(x, weight), {}
    ft.warm_up(lambda m: seen.update({m: ft.linear(x[:m], weight)}), [40, 3], progress=False)
    assert sorted(seen) == [3, 40] and not seen[40].any()
    assert_same_bits(ft.linear(x, weight), want)


@pytest.mark.parametrize("kind", ["fp8", "experts"])
def test_warm_up_finds_the_kernels_of_counts_that_it_does_not_try(kind):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def add_graphs(m, add):
        with _runtime.recording() as traces:
            if kind == "fp8":
                ft.linear(ft.quantize_tensor(meta(m, 640)), ft.quantize_tensor(meta(256, 640)))
            else:
                ft.expert_layer(
                    meta(m, 64), meta(m, 3, dtype=torch.int32), meta(m, 3), meta(4, 128, 64), meta(4, 64, 64)
                )
        for trace in traces:
            add(trace.graph, trace.options(device="auto", target="sm_90"))

    survey = _warm_up._Survey(add_graphs, range(1, 101))
    survey.explore(progress=False)
    found, tried = survey.known(), len(survey._found)
    assert tried < 80
    assert [position + 1 for position in range(100) if not survey.at(position) <= found] == []


def test_after_warm_up_no_token_count_compiles(gpu, capfd):
    weight = ft.pack(ft.quantize_tensor(randn(384, 640, device=gpu)), input_dtype=torch.float8_e4m3fn)

    def step(m):
        return ft.linear(ft.quantize_tensor(randn(m, 640, device=gpu), ft.Quantization(block=(1, 0))), weight)

    ft.warm_up(step, 300)
    assert "compiling" in capfd.readouterr().err
    before = _core.compilation_count()
    for m in range(1, 301):
        step(m)
    assert _core.compilation_count() == before
