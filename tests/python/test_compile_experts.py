"""The back end takes `topk` after a matmul, and grouped matmuls."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, compiled
from layers import E4M3, assert_same_bits, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
needs_grouped_mm = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="needs a later PyTorch")


def plan_of(model, *inputs):
    plan = fusemm.explain(model, *inputs, target="sm_90")
    return [step["kind"] for step in plan.steps], plan.outside


def test_a_router_is_a_matmul_and_a_route_step(device):
    weight = randn(16, 64, device=device, dtype=torch.float32) / 8

    def router(x):
        scores, indices = F.linear(x, weight).softmax(-1).topk(3)
        return scores / scores.sum(-1, keepdim=True), indices

    ours = compiled(router, dynamic=True)
    for tokens in 4, 300:
        x = randn(tokens, 64, device=device, dtype=torch.float32)
        torch.testing.assert_close(ours(x), router(x))
    assert plan_of(router, x[:4]) == (["matmul", "route"], [])


@pytest.mark.parametrize(("axis", "largest"), [(-1, True), (-1, False), (0, True), (0, False)])
def test_topk_orders_special_values_as_pytorch_does(axis, largest, device):
    special = torch.tensor([torch.nan, -torch.inf, 0.0, torch.inf, -1e-30, 2.0, -3.0, 1e-30])
    addend = torch.stack([special.roll(shift) for shift in range(8)]).to(device, torch.bfloat16)
    x, weight = addend.new_zeros(8, 64), addend.new_ones(8, 64)

    def model(x, addend):
        return tuple((F.linear(x, weight) + addend).topk(8, axis, largest))

    torch.testing.assert_close(compiled(model)(x, addend), model(x, addend), rtol=0, atol=0, equal_nan=True)
    assert axis == 0 or plan_of(model, x, addend) == (["matmul", "route"], [])


def test_a_topk_that_is_not_taken_stays_one_call():
    weight, x = randn(1025, 32, dtype=torch.float32), randn(2, 32, dtype=torch.float32)

    def model(x):
        return *F.linear(x, weight).topk(2), *x.topk(2)

    torch.testing.assert_close(compiled(model)(x), model(x))
    kinds, (long, alone) = plan_of(model, x)
    assert kinds == ["matmul"] and "at most 1024" in long and "no matmul takes it" in alone


def test_a_dynamic_dimension_may_outgrow_the_limit_of_topk(device):
    weight = randn(4, 32, device=device, dtype=torch.float32)

    def model(x):
        return tuple(F.linear(x, weight).topk(3, dim=0))

    ours = compiled(model, dynamic=True)
    for tokens in 5, 1500:
        x = randn(tokens, 32, device=device, dtype=torch.float32)
        torch.testing.assert_close(ours(x), model(x))


def by_expert(x, weights, ends):
    return torch.cat([rows @ weight for rows, weight in zip(x.tensor_split(ends[:-1]), weights, strict=True)])


@needs_grouped_mm
def test_grouped_matmuls_fuse_with_their_gating(device):
    x, gate, up = randn(24, 128, device=device), *(randn(3, 64, 128, device=device).mT / 8 for _ in range(2))

    def model(x, offs):
        return F.silu(F.grouped_mm(x, gate, offs=offs)) * torch._grouped_mm(x, up, offs)

    ours = compiled(model)
    for ends in [5, 5, 24], [0, 24, 24]:
        offs = torch.tensor(ends, dtype=torch.int32, device=device)
        assert_near(ours(x, offs), F.silu(by_expert(x, gate, ends)) * by_expert(x, up, ends))
    assert plan_of(model, x, offs) == (["map", "matmul"], [])  # The map makes counts of the ends.


@needs_grouped_mm
def test_a_scaled_grouped_matmul(device):
    x, weights = randn(32, 128, device=device).to(E4M3), randn(3, 64, 128, device=device).to(E4M3).mT
    rows, columns, ends = torch.rand(32).to(device), torch.rand(3, 64).to(device), [16, 16, 32]

    def model(x, offs):
        return torch._scaled_grouped_mm(x, weights, rows, columns, offs, out_dtype=torch.bfloat16).relu()

    want = by_expert(x.float() * rows[:, None], weights.float() * columns[:, None], ends).relu().bfloat16()
    assert_near(compiled(model)(x, torch.tensor(ends, dtype=torch.int32, device=device)), want)


@needs_grouped_mm
def test_other_grouped_matmuls_stay_with_pytorch():
    x, weights = randn(3, 8, 32), randn(3, 32, 16)

    def model(x):
        return F.grouped_mm(x, weights)

    assert_same_bits(compiled(model)(x), model(x))
    assert "only of [M, K] and [G, K, N]" in plan_of(model, x)[1][0]
