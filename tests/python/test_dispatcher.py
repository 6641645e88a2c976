"""The cache of programs, and the two ways in which tensors reach it."""

from concurrent.futures import ThreadPoolExecutor

import fusemm
import pytest
import torch
from fusemm import _core
from fusemm.torch import _runtime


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


def test_only_the_kinds_that_need_it_are_supervised_again():
    asked = []

    def supervise(run, x):
        asked.append(x.dtype)
        return run(x) if x.dtype == torch.float32 else None

    negate = _runtime.dispatcher(lambda trace, x: [-trace.input(x)], supervise=supervise)
    for x in [torch.ones(4), torch.ones(4, dtype=torch.bfloat16)] * 3:
        assert torch.equal(negate(x)[0], -x)
    assert (asked.count(torch.float32), asked.count(torch.bfloat16)) == (3, 1)
