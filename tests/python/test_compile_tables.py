"""torch.compile(backend="fusemm") looks 4-bit codes up in its kernel, and still follows the model."""

import fusemm
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, compiled, placed
from fusemm.torch import E2M1, NF4
from fusemm.torch._compile import region
from spellings import (
    BF16,
    TABLES,
    K,
    Layer,
    N,
    codes,
    half,
    in_groups,
    mxfp4_by_a_list,
    nf4_divided_by_its_scales,
    nibbles,
    nvfp4_by_sign_and_magnitude,
    scales,
)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
GLOBAL = torch.tensor(E2M1)


def by_table(x, table, pairs, scale):
    return F.linear(x, in_groups(table[nibbles(pairs.view(torch.uint8)).long()], scale.float()).to(BF16))


def layer_of(device="cpu"):
    buffers = {"t": torch.tensor(NF4), "w": codes(0, 255, N, K // 2, dtype=torch.uint8), "s": scales(N, 4, mean=0.1)}
    return Layer(lambda self, x: by_table(x, self.t, self.w, self.s), **buffers).to(device), half(4, K).to(device)


@pytest.mark.parametrize("spelling", TABLES)
def test_a_packed_table_of_e2m1_gets_its_decoder(spelling):
    layer, inputs = spelling(24)
    (matmul,) = fusemm.explain(compiled(layer, pack=True), *inputs, target="sm_90").steps
    assert TABLES[spelling] in matmul["operands"] and not matmul["kernel"].startswith("portable")


# A table that is read in each call must have all 16 values.
@pytest.mark.parametrize("spelling", [each for each in TABLES if each is not nvfp4_by_sign_and_magnitude])
def test_weights_that_are_not_packed_are_decoded_by_a_tuned_kernel(spelling):
    layer, inputs = spelling(24)
    explanation = fusemm.explain(layer, *inputs, target="sm_90")
    assert explanation.outside == [] and explanation.prepare == []
    *maps, matmul = explanation.steps
    assert len(maps) <= (spelling is nf4_divided_by_its_scales)  # The reciprocals of its scales.
    decoder = "f4e2m1fn" if spelling is mxfp4_by_a_list else "(table"
    assert decoder in matmul["operands"] and not matmul["kernel"].startswith("portable")


@pytest.mark.parametrize("pack", [False, True])
def test_a_global_table_with_the_types_of_pytorch(pack):
    pairs = codes(0, 255, N, K // 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    exponents = codes(120, 123, N, K // 32, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    layer, x = Layer(lambda self, x: by_table(x, GLOBAL, self.w, self.s), w=pairs, s=exponents), half(4, K)
    ours = compiled(layer, strict=True, pack=pack)
    assert_near(ours(x), layer(x))
    (step,) = fusemm.explain(ours, x, target="sm_90").steps
    assert "u4 (table" in step["operands"] and not step["kernel"].startswith("portable")


@pytest.mark.parametrize("pack", [False, True])
def test_a_changed_table_is_followed(pack, device):
    layer, x = layer_of(device)
    ours = compiled(layer, pack=pack)
    changes = [lambda: None, lambda: layer.t.mul_(-2), lambda: setattr(layer, "t", torch.tensor(E2M1, device=device))]
    for change in changes if pack else [*changes, lambda: layer.t.data.neg_()]:
        change()
        assert_near(ours(x), layer(x))


@pytest.mark.parametrize("pack", [False, True])
def test_a_code_beyond_the_table_raises_as_in_pytorch(pack):
    layer, (x,) = nf4_divided_by_its_scales(4)
    ours = compiled(layer, pack=pack)
    ours(x)
    layer.w[7, 7] = 16
    with pytest.raises(IndexError, match="out of bounds for a dimension of size 16"):
        ours(x)


@pytest.mark.parametrize(
    "places, is_checked",
    [
        (lambda w: w & 15, False),
        (lambda w: w >> 4, False),
        (lambda w: w // 16, False),
        (lambda w: w.int() % 16, False),
        (lambda w: w.view(torch.int8) >> 4, False),  # From -8 to 7.
        (lambda w: w & 31, True),
        (lambda w: w >> 3, True),
        (lambda w: (w & 15) + 1, True),
        (lambda w: w.view(torch.int8).int() >> 2, True),
        (lambda w: (w.view(torch.int8) >> 4).to(torch.uint8), True),
    ],
)
def test_only_codes_that_may_exceed_the_table_are_checked(places, is_checked, monkeypatch):
    w, x, checks = codes(0, 255, 32, 64, dtype=torch.uint8), torch.randn(2, 64), []
    require = region.require
    monkeypatch.setattr(region, "require", lambda *args, **more: checks.append(1) or require(*args, **more))
    layer = Layer(lambda self, x: F.linear(x, GLOBAL[places(self.w).long()]), w=w)
    if is_checked:
        with pytest.raises(IndexError, match="out of bounds"):
            compiled(layer, pack=True)(x)
    else:
        torch.testing.assert_close(compiled(layer, pack=True, strict=True)(x), layer(x))
        assert checks == []


def test_inductor_compiles_what_is_around_a_table(gpu):
    layer, (x,) = placed(next(iter(TABLES)), 4, gpu)
    ours = torch.compile(lambda x: layer(x).softmax(-1), backend="fusemm", fullgraph=True)
    assert_near(ours(x), layer(x).softmax(-1))


def test_a_cuda_graph_replays_on_new_codes_and_a_new_table(gpu):
    layer, x = layer_of(gpu)
    ours, graph = compiled(layer), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        y = ours(x)
    layer.w.bitwise_not_()
    layer.t.neg_()
    graph.replay()
    assert_near(y, layer(x))
