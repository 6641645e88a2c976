"""Streams and CUDA graphs. A dynamic scale for the whole result makes each layer here use the state."""

import gc

import fusemm
import fusemm.torch as ft
import pytest
import torch
from fusemm.torch import _runtime
from layers import assert_same_bits, operands, randn


@pytest.fixture
def layer(gpu):
    weight = ft.pack(operands("int4", (1, 1024), (2048, 1024), gpu)[1])
    return lambda x: ft.linear(x, weight, activation="relu", quantize=ft.Quantization())


def capture(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*args)
    return graph, result


def test_work_goes_to_the_current_stream(layer):
    x, late = randn(64, 1024, device="cuda"), randn(64, 1024, device="cuda")
    want = layer(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        got = layer(x.copy_(late))
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.mark.parametrize("tokens, is_warm", [(48, True), (49, False)])
def test_a_graph_replays_on_new_inputs(layer, tokens, is_warm):
    x = randn(tokens, 1024, device="cuda")
    if is_warm:
        layer(x)
    graph, got = capture(layer, x)
    for factor in 8, 1 / 64:
        x.mul_(factor)
        graph.replay()
        assert_same_bits(got, layer(x))


@pytest.mark.parametrize("backend", ["native", "cublaslt"])
def test_a_first_call_may_be_captured_on_any_back_end(backend, gpu):
    x, weight = operands("bf16", (37, 512), (256, 512), gpu)
    with fusemm.options(backend=backend):
        graph, got = capture(ft.linear, x, weight)
        graph.replay()
        assert_same_bits(got, ft.linear(x, weight))


def test_graphs_and_streams_that_run_at_once_share_no_state(layer):
    inputs = [randn(64, 1024, device="cuda") * 4**i for i in range(4)]
    wanted = [layer(x) for x in inputs]
    graphs = [capture(lambda x: [layer(x) for _ in range(20)], x) for x in inputs[:2]]
    streams = [torch.cuda.Stream() for _ in inputs]
    results = [result for _, result in graphs]
    torch.cuda.synchronize()
    for stream, (graph, _) in zip(streams, graphs, strict=False):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000)
            graph.replay()
    for stream, x in zip(streams[2:], inputs[2:], strict=True):
        with torch.cuda.stream(stream):
            results.append([layer(x) for _ in range(20)])
    torch.cuda.synchronize()
    for all_got, want in zip(results, wanted, strict=True):
        for got in all_got:
            assert_same_bits(got, want)


def test_a_later_graph_may_take_the_state_of_one_that_is_gone(layer):
    x = randn(64, 1024, device="cuda")
    for _ in range(4):
        x = x / 4
        graph, got = capture(layer, x)
        graph.replay()
        assert_same_bits(got, layer(x))
        del graph
        gc.collect()


def test_a_graph_keeps_a_program_that_the_cache_has_dropped(gpu, monkeypatch):
    def build(trace, x, first):
        table = torch.arange(first, first + 256.0).numpy().tobytes()
        return [trace.input(x) + trace.graph.constant("f32", [256], table)]

    monkeypatch.setattr(_runtime, "PROGRAMS_PER_OPERATOR", 1)
    add, x = _runtime.dispatcher(build), torch.zeros(256, device=gpu)
    graph, (got,) = capture(add, x, 0)
    for first in 1000, 2000, 3000:
        add(x, first)
    graph.replay()
    assert torch.equal(got, torch.arange(256.0, device=gpu))


class QueriesWhenFreed:
    """Makes a call that a capture forbids, as destructors in other libraries do."""

    def __init__(self):
        self.event = torch.cuda.Event()
        self.event.record()

    def __del__(self):
        self.event.query()


@pytest.mark.parametrize("litter", ["graph", "event"])
def test_garbage_that_a_first_call_collects_leaves_the_capture_whole(litter, gpu):
    x = torch.ones(256, device=gpu)
    garbage = [capture(torch.neg, x)[0] if litter == "graph" else QueriesWhenFreed()]

    def build(trace, x):
        garbage.clear()
        return [-trace.input(x)]

    graph, (got,) = capture(_runtime.dispatcher(build), x)
    x.fill_(3)
    graph.replay()
    assert not garbage and torch.equal(got, -x)


def test_what_is_refused_during_a_capture_leaves_it_whole(layer):
    x, graph = randn(64, 1024, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(fusemm.Error, match="being captured"):
            ft.pack(x)
        with pytest.raises(fusemm.Error, match="cannot be captured"):
            ft.warm_up(lambda m: layer(x), [64], progress=False)
        got = layer(x)
    graph.replay()
    assert_same_bits(got, layer(x))


def test_inductors_own_cuda_graphs(layer):
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for factor in 64, 16, 4, 1:
        x = randn(64, 1024, device="cuda") * factor
        assert_same_bits(compiled(x), layer(x))
