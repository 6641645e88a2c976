"""What torch.compile(backend="fusemm") fuses, and what it leaves to PyTorch."""

import copy
import sys

import fusemm
import fusemm.torch
import pytest
import torch
import torch.nn.functional as F
from compiling import TOLERANCE, assert_near, compiled, placed
from fusemm import _core
from fusemm.torch._compile import backend, weights
from layers import assert_close
from spellings import BF16, E4M3, GROUP, SPELLINGS, K, Layer, N, codes, fp8, half, int4_in_int8, scales
from torch import nn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_one_kernel(spelling, device):
    layer, inputs = placed(spelling, 24, device)
    assert_near(compiled(layer, strict=True, pack=True)(*inputs), layer(*inputs))
    explanation = fusemm.explain(layer, *inputs, target="sm_90", options={"pack": True})
    (step,) = explanation.steps
    assert explanation.outside == []
    assert SPELLINGS[spelling] in step["operands"]
    assert not step["kernel"].startswith("portable")


@pytest.mark.parametrize(
    ("rows", "columns"), [((1, K), (1, K)), ((1, GROUP), (GROUP, GROUP)), ((1, GROUP), (1, GROUP))]
)
def test_scaled_mm_takes_each_shape_of_scales(rows, columns, device):
    x, w = fp8(32, K).to(device), fp8(N, K).to(device)
    sx = scales(32 // rows[0], K // rows[1], mean=1 / 50).to(device)
    sw = scales(N // columns[0], K // columns[1], mean=1 / 800).to(device)
    matmul = compiled(lambda: torch._scaled_mm(x, w.T, sx, sw.T, out_dtype=BF16), strict=True)
    a, b = (
        q.float() * s.repeat_interleave(i, 0).repeat_interleave(j, 1)
        for q, s, (i, j) in [(x, sx, rows), (w, sw, columns)]
    )
    assert_near(matmul(), (a @ b.T).to(BF16))


def test_scaled_mm_with_recipes(device):
    x, w = fp8(32, K).to(device), fp8(N, K).to(device)
    sx = scales(K // GROUP, 32, mean=1 / 50).to(device).T
    sw = scales(N // GROUP, 4, mean=1 / 800).to(device)  # K is padded to four blocks.
    rows, tiles = [F.ScalingType.BlockWise1x128.value], [F.ScalingType.BlockWise128x128.value]
    scaled_mm = torch.ops.aten._scaled_mm_v2
    matmul = compiled(lambda: scaled_mm(x, w.T, [sx], rows, [], [sw.T], tiles, [], None, BF16), strict=True)
    b = w.float() * sw.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:, :K]
    assert_near(matmul(), ((x.float() * sx.repeat_interleave(GROUP, 1)) @ b.T).to(BF16))


def test_epilogues_mean_what_they_mean_in_pytorch():
    epilogues = [
        *(F.leaky_relu, F.hardswish, F.softplus, F.elu, F.mish, torch.sign, torch.trunc, torch.round, torch.cos),
        lambda y: torch.add(1.5 - y, y**3, alpha=0.25),
        lambda y: 2 / (y.abs() + 1) ** 1.5 + (y.abs() + 1) ** -0.5,
        lambda y: y.masked_fill((y > 1) & ~(y >= 3) | y.isnan(), -7.0),
        lambda y: (y * 9).round().clamp(-128, 127).to(torch.int8) & 0xF3,
        lambda y: y.floor().int() // 4 + y.ceil().int() % 8,
        lambda y: y.floor().bool(),
        lambda y: (y * 200).to(E4M3).view(torch.uint8),
        lambda y: y.view(torch.int32) >> 23,
        lambda y: y.T.amin(0, keepdim=True),
        lambda y: y[:, 0::2] * y[:, 1::2],
        lambda y: y.T + torch.arange(3, 11, 2),
    ]
    x, w = torch.randint(-8, 9, (4, 16)) / 8, torch.randint(-8, 9, (16, 8)) / 4  # They accumulate exactly.

    def model(x, w):
        return [epilogue(x @ w) for epilogue in epilogues]

    torch.testing.assert_close(compiled(model, strict=True)(x, w), model(x, w))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64])
def test_a_float_that_does_not_fit_its_integer_type_becomes_what_it_does_in_pytorch(source, dtype, device):
    numbers = [5.5, -1.5, 128, 300, -200, 70000, 2**31, -3 * 2**30, 2**70, -(2**70), torch.inf, torch.nan]
    x, w = torch.tensor(numbers, dtype=source, device=device)[:, None], torch.ones(1, 8, dtype=source, device=device)
    assert torch.equal(compiled(lambda: (x @ w).to(dtype), strict=True)(), (x @ w).to(dtype))


def test_requantizing_to_int8_keeps_the_tuned_kernel():
    def layer(x, w):
        blocks = (x @ w.T).float().unflatten(-1, (-1, GROUP))
        scale = blocks.abs().amax(-1, keepdim=True) / 127
        return (blocks / scale).round().clamp(-127, 127).to(torch.int8).flatten(-2), scale

    explanation = fusemm.explain(layer, half(24, K), half(N, K), target="sm_90")
    (step,) = explanation.steps
    assert explanation.outside == [] and not step["kernel"].startswith("portable")


@pytest.mark.parametrize("fallback", ["eager", "inductor"])
def test_a_lazily_negated_input_keeps_its_sign(fallback):
    z, w = torch.randn(4, 8, dtype=torch.complex64), torch.randn(8, 8)

    def model(x, z):
        return x @ w, x + 1, z.imag @ w

    torch.testing.assert_close(compiled(model, fallback=fallback)(z.conj().imag, z.conj()), model(-z.imag, z.conj()))


def test_autocast_decides_the_types():
    def model(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = (x @ w).relu()
        return exact, (x @ w).relu()

    x, w = torch.randn(4, 32), torch.randn(32, 8)
    ours = compiled(model)
    with torch.autocast("cpu"):
        assert_near(ours(x, w), model(x, w))
    assert_near(ours(x, w), model(x, w))


def _sum_of_one_input(x, w):
    return sum((x @ part).relu() for part in w.unbind())


def _sum_at_the_end(x, w):
    return sum([x @ part for part in w.split(1)][::-1])


def _layers_and_their_sum(x, w):
    return sum([x := (x @ part).tanh() for part in w.unbind()])


def _long_chain(x, w):
    y = x @ w[0]
    for _ in range(3 * len(w)):
        y = y.sin()
    return y.sum()


def _quantized_stream(x, w):
    for part in w.unbind():
        y = F.gelu((x > 0).float() @ part, approximate="tanh")
        x = x + F.hardswish(y.flip(-1))
    return x


@pytest.mark.parametrize(
    "model", [_sum_of_one_input, _sum_at_the_end, _layers_and_their_sum, _long_chain, _quantized_stream]
)
def test_the_work_of_rewriting_grows_linearly(model, monkeypatch):
    counts, rewrite = [], backend.rewrite

    def count(*_):
        counts[-1] += 1

    def counted(*arguments):
        """Counts the calls of functions."""
        counts.append(0)
        sys.setprofile(count)
        try:
            return rewrite(*arguments)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(backend, "rewrite", counted)
    for size in 16, 64:
        x, w = torch.randn(2, 8), torch.randn(size, 8, 8) / 8
        torch.testing.assert_close(compiled(model, dynamic=False)(x, w), model(x, w), rtol=1e-4, atol=1e-4)
    assert counts[1] < 5 * counts[0]


def test_weights_may_be_moved_about():
    def forward(self, x):
        w = F.pad(self.w[1:, self.order].flip(0), (0, 2, 1, 0), value=0.5).repeat(2, 1)
        return x @ torch.cat([w, self.w[2].repeat(2)[None, :10]]).T

    layer, x = Layer(forward, w=torch.randn(6, 8), order=torch.randperm(8) - 4), torch.randn(3, 10)
    torch.testing.assert_close(compiled(layer, strict=True, pack=True)(x), layer(x))


def test_a_number_is_not_rounded_to_bf16():
    x, w = codes(-8, 7, 16, 16).to(BF16), torch.eye(16, dtype=BF16)
    assert torch.equal(compiled(lambda: (x @ w) * 1.0039, strict=True)(), x * 1.0039)


class Block(nn.Module):
    """Has a norm, an operation that fusemm lacks, values that two matmuls use, and a buffer that it writes."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.qk, self.out = nn.Linear(32, 64), nn.Linear(32, 32)
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        q, k = self.qk(x).split(32, dim=-1)
        h = x + self.out(q.cumsum(1) * k.roll(1, -1))
        normed = self.norm(h)
        y = h + self.down(F.silu(self.gate(normed)) * self.up(normed))
        self.peak.copy_(torch.maximum(self.peak, y.abs().amax()))
        return y


def test_the_rest_stays_with_pytorch(device):
    block, x = Block().to(device, BF16), half(2, 5, 32).to(device)
    eager = copy.deepcopy(block)
    ours = compiled(block, fallback="inductor" if device == "cuda" else "eager")
    assert_near((ours(x), block.peak), (eager(x), eager.peak))

    explanation = fusemm.explain(block, x, target="sm_90")
    assert [step["kind"] for step in explanation.steps] == ["matmul"] * 4
    # The second matmul adds the residual, and leaves the norm's f32 square to the norm.
    assert [sum(line.startswith("out") for line in step["formulas"]) for step in explanation.steps] == [1, 1, 1, 2]
    assert "cumsum (aten.cumsum.default): fusemm lacks this operation" in explanation.outside
    assert "Outside fusemm:" in str(explanation)


def _outside(explanation):
    """The operators, without their namespace and overload."""
    return [line.split(".")[1] for line in explanation.outside]


def test_one_matmul_quantizes_and_the_next_dequantizes(device):
    def model(x, first, second):
        blocks = (x @ first.T).float().unflatten(-1, (-1, GROUP))
        scale = blocks.abs().amax(-1, keepdim=True) / 448
        return ((blocks / scale).to(E4M3).float() * scale).flatten(-2) @ second.float().T

    inputs = [x.to(device) for x in (half(24, K), half(N, K), fp8(N, N))]
    explanation = fusemm.explain(model, *inputs, target="sm_90")
    assert explanation.outside == [] and [step["kind"] for step in explanation.steps] == ["matmul"] * 2
    assert explanation.steps[1]["operands"].startswith("f8e4m3fn (scale per 1 x 128) times f8e4m3fn")
    assert_close(compiled(model, strict=True)(*inputs), model(*inputs), TOLERANCE[E4M3])


def test_an_input_that_is_quantized_twice_is_left_to_inductor_twice():
    def model(x, gate, up):
        gate, up = ((x * 4).to(E4M3).to(BF16) @ w.to(BF16).T for w in (gate, up))
        return gate.relu() * up

    # For few tokens the matmul quantizes it.
    explanation = fusemm.explain(model, half(200, K), fp8(N, K), fp8(N, K), target="sm_90")
    assert [step["operands"].split(",")[0] for step in explanation.steps] == ["f8e4m3fn times f8e4m3fn"] * 2
    assert _outside(explanation) == ["mul", "convert_element_type"] * 2


def test_gate_and_up_pair_past_their_adapters():
    def model(x, w, a, b):
        gate, up = (x @ w[i].T + x @ a[i].T @ b[i].T for i in range(2))
        return F.silu(gate) * up

    inputs = half(24, K), half(2, N, K) / 16, half(2, 16, K) / 16, half(2, N, 16) / 4
    explanation = fusemm.explain(model, *inputs, target="sm_90")
    assert explanation.outside == [] and len(explanation.steps) == 5
    assert_near(compiled(model, strict=True)(*inputs), model(*inputs))


@pytest.mark.parametrize("is_fixed", [True, False])
def test_the_planner_decides_what_is_a_block_scale(is_fixed):
    def model(x, w, s, groups):
        return x @ (w.to(BF16) * s[:, torch.arange(K) // GROUP if is_fixed else groups]).T

    inputs = half(24, K), codes(-8, 7, N, K), scales(N, K // GROUP, mean=0.01, dtype=BF16), torch.arange(K) % 2
    explanation = fusemm.explain(model, *inputs, target="sm_90")
    (step,) = explanation.steps
    assert ("s8 (scale per 1 x 128)" in step["operands"]) == is_fixed
    assert sorted(_outside(explanation)) == ([] if is_fixed else ["convert_element_type", "index", "mul"])
    assert_near(compiled(model)(*inputs), model(*inputs))


def test_only_the_end_that_would_cost_a_fast_kernel_is_given_up():
    inputs = half(24, 50), half(30, 50)  # The tuned kernels need aligned rows.
    if fusemm.explain(F.linear, *inputs, target="sm_90").steps[0]["caveat"]:
        pytest.skip("needs cuBLASLt")
    explanation = fusemm.explain(lambda x, w: (F.linear(x, w) * 2).sin(), *inputs, target="sm_90")
    (step,) = explanation.steps
    assert not step["caveat"] and "mul" in step["fused"] and _outside(explanation) == ["sin"]


def test_a_value_that_leaves_and_comes_back_makes_no_cycle():
    def model(x, w):
        y = x @ w
        early = y.sort().values
        return early.cos(), y.relu() + early, y.exp()

    x, w = torch.randn(4, 8), torch.randn(8, 8)
    torch.testing.assert_close(compiled(model)(x, w), model(x, w))


def test_results_keep_their_strides_and_aliases():
    def model(x, w):
        y = (x @ w).view(2, 3, 8).permute(2, 0, 1).relu()
        return y, y[1:]

    x, w = torch.randn(6, 8), torch.randn(8, 8)
    (got, part), (expected, _) = compiled(model, strict=True)(x, w), model(x, w)
    torch.testing.assert_close(got, expected, check_stride=True)
    assert part.data_ptr() == got[1:].data_ptr()


def test_strict_names_what_stays_outside():
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    with pytest.raises(fusemm.Error, match=r"strict.*\n.*aten.sort.*lacks"):
        compiled(lambda: (x @ w).sort().values, strict=True)()
    relaxed = compiled(lambda: (x @ w).softmax(-1))
    torch.testing.assert_close(relaxed(), (x @ w).softmax(-1))
    with fusemm.options(strict=True), pytest.raises(fusemm.Error, match="aten.sum"):
        relaxed()


def test_strict_allows_every_view():
    def model(x, w):
        y = (x @ w).relu()
        return y.unbind(), y.diagonal(), y.unfold(1, 4, 2), y.chunk(2)

    x, w = torch.randn(4, 8), torch.randn(8, 8)
    torch.testing.assert_close(compiled(model, strict=True, dynamic=True)(x, w), model(x, w))


def test_types_that_fusemm_lacks_stay_with_pytorch():
    x = torch.randn(4, 4, dtype=torch.complex64)
    torch.testing.assert_close(compiled(lambda: x @ x)(), x @ x)
    assert any("complex64" in line for line in fusemm.explain(lambda x: x @ x, x).outside)


@pytest.mark.parametrize("options", [{"precision": "low"}, {"strict": 1}, {"fallback": "tvm"}, {"max_autotune": True}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        compiled(lambda x: x @ x, **options)(torch.randn(4, 4))


def test_gradients_are_pytorchs():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4)), torch.randn(3, 8)
    with torch.enable_grad():
        got, expected = (torch.autograd.grad(f(x).square().sum(), model.parameters()) for f in (compiled(model), model))
    torch.testing.assert_close(got, expected)


def test_over_inductor(device):
    layer, (x,) = placed(int4_in_int8, 24, device)

    def model(x):
        # For the CPU, Inductor calls PyTorch's own sort, and so need not probe and run the C++ compiler.
        return layer(x).sort().values if device == "cpu" else layer(x).float().cumsum(-1)

    ours = compiled(model, dynamic=True, fallback="inductor", pack=True, **{"cpp.vec_isa_ok": False})
    for tokens in (x, x[:, :5].contiguous()):
        assert_near(ours(tokens), model(tokens))
        layer.s.neg_()
    assert len(weights._BY_FIRST_WEIGHT) == 1


@pytest.mark.parametrize("pack", [False, True])
def test_no_token_count_compiles_after_warm_up(pack, gpu):
    layer, (x,) = placed(int4_in_int8, 40, gpu)
    ours = compiled(layer, dynamic=True, pack=pack)
    fusemm.torch.warm_up(lambda tokens: ours(x[0, :tokens]), 40, progress=False)
    before = _core.compilation_count()
    for tokens in (1, 2, 9, 23, 40):
        assert_near(ours(x[0, :tokens]), layer(x[0, :tokens]))
    assert _core.compilation_count() == before


def test_a_tangent_is_an_error_and_is_not_dropped():
    model, x = compiled(torch.nn.Linear(32, 16)), torch.randn(3, 32)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.raises(RuntimeError, match=r"forward-mode (AD )?tangent"):  # Later, Dynamo refuses it first.
            model(dual)
        assert model(dual.detach()).shape == (3, 16)
