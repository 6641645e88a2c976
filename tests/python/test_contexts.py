"""Green contexts, which have a part of a GPU and a default stream of their own."""

import gc
from contextlib import contextmanager

import fusemm
import fusemm.torch as ft
import pytest
import torch
from layers import randn


@pytest.fixture
def partition(gpu):
    """Makes a green context of so many SMs."""
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    torch.zeros(1, device=gpu)
    return lambda sms: green_contexts.GreenContext.create(sms, 0)


@contextmanager
def as_context(green):
    green.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        green.pop_context()


@contextmanager
def as_stream(green):
    torch.cuda.synchronize()
    with torch.cuda.stream(green.Stream()):
        yield
        torch.cuda.current_stream().synchronize()


either_way = pytest.mark.parametrize("inside", [as_context, as_stream])


def layer():
    return randn(16, 1024, device="cuda"), randn(2048, 1024, device="cuda") / 32


def assert_is_matmul(y, x, w):
    torch.testing.assert_close(y.float(), x.float() @ w.float().T, rtol=0.01, atol=0.01)


@either_way
@pytest.mark.parametrize("sms", [8, 64])
def test_attention_fits_its_partition(partition, inside, sms):
    q, (k, v) = randn(1, 16, 128, device="cuda"), randn(2, 1, 4096, 2, 128, device="cuda")
    whole = ft.decode_attention(q, k, v)
    with inside(partition(sms)):
        part = ft.decode_attention(q, k, v)
    torch.testing.assert_close(part, whole, rtol=0.02, atol=1e-3)


@either_way
@pytest.mark.parametrize("backend", ["native", "cublaslt"])
def test_a_warm_call_follows_the_partitions_stream(partition, inside, backend):
    (x, w), late = layer(), randn(16, 1024, device="cuda")
    with fusemm.options(backend=backend):
        ft.linear(x, w)
        with inside(partition(16)):
            for source in x, late:  # The first turn loads the kernels, which may wait for the device.
                torch.cuda._sleep(100_000_000)
                y = ft.linear(torch.mul(source, 1, out=x), w)
    assert_is_matmul(y, late, w)


@either_way
def test_calls_and_packed_weights_outlive_the_partition_of_their_first_use(partition, inside):
    x, w = layer()
    with inside(partition(16)):
        packed = ft.pack(w)
        first = ft.linear(x, packed)
    gc.collect()
    for y in first, ft.linear(x, packed):
        assert_is_matmul(y, x, w)
    assert torch.equal(packed.unpack(), w)


def test_a_partitions_stream_can_be_captured(partition):
    (x, w), green, graph = layer(), partition(16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=green.Stream()):
        y = ft.linear(x, w)
    x.neg_()
    graph.replay()
    torch.cuda.synchronize()
    assert_is_matmul(y, x, w)
