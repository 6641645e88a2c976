"""How torch.compile(backend="fusemm") reads, packs and watches weights."""

import gc
import re

import fusemm
import fusemm.torch
import pytest
import torch
from compiling import assert_near, compiled, placed
from fusemm.torch._compile import weights
from spellings import BF16, SPELLINGS, half, int4_in_int8
from torch import nn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def packs(monkeypatch):
    """Gets an item for each time that weights are packed."""
    calls, pack = [], weights.pack_into
    monkeypatch.setattr(weights, "pack_into", lambda *arguments: calls.append(pack(*arguments)))
    return calls


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_by_default_a_spelling_reads_its_weights_where_they_lie(spelling, device, packs):
    layer, inputs = placed(spelling, 24, device)
    assert_near(compiled(layer)(*inputs), layer(*inputs))
    assert packs == []


def test_explain_tells_the_packed_plan_from_the_default_one():
    layer, (x,) = int4_in_int8(4)
    plain = fusemm.explain(layer, x, target="sm_90")
    assert plain.prepare == [] and "s8" in plain.steps[0]["operands"]
    for function in layer, lambda x: layer(x):
        packed = fusemm.explain(compiled(function, pack=True), x, target="sm_90")
        assert packed.prepare and "s4" in packed.steps[0]["operands"]
    assert weights._BY_FIRST_WEIGHT == {}


@pytest.mark.parametrize("how", ["data", "numpy", "inference mode"])
def test_by_default_any_write_to_a_weight_is_seen(how):
    with torch.inference_mode(how == "inference mode"), torch.no_grad():
        layer, x = nn.Linear(32, 16), torch.randn(4, 32)
        ours = compiled(layer)
        ours(x)
        elements = layer.weight.detach().numpy() if how == "numpy" else layer.weight.data
        elements += 1
        torch.testing.assert_close(ours(x), layer(x))


def test_by_default_a_cuda_graph_sees_load_state_dict(gpu):
    layer, x = nn.Linear(512, 256, device=gpu, dtype=BF16), half(16, 512).to(gpu)
    ours, graph = compiled(layer), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        y = ours(x)
    layer.load_state_dict({name: -tensor for name, tensor in layer.state_dict().items()})
    graph.replay()
    assert_near(y, layer(x))


@pytest.mark.parametrize("pack", [False, True])
def test_a_weight_may_be_swapped(pack):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    ours, other = compiled(layer, pack=pack), nn.Parameter(torch.randn(8, 8))
    for _ in range(3):
        torch.testing.assert_close(ours(x), layer(x))
        torch.utils.swap_tensors(layer.weight, other)


def test_token_counts_share_one_graph_and_one_packing(device, packs):
    layer, (x,) = placed(int4_in_int8, 40, device)
    ours = compiled(layer, dynamic=True, strict=True, pack=True)
    ours(x[:, :7])
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (3, 16, 33):
            assert_near(ours(x[:, :tokens]), layer(x[:, :tokens]))
    for tokens in (1, 0):
        assert_near(ours(x[:, :tokens]), layer(x[:, :tokens]))
    assert len(packs) == 1


def test_changed_weights_are_packed_again(device, packs):
    layer, (x,) = placed(int4_in_int8, 4, device)
    ours = compiled(layer, pack=True)
    changes = [
        lambda: None,
        lambda: layer.s.mul_(-2),
        lambda: layer.load_state_dict(int4_in_int8(4)[0].state_dict()),
        lambda: layer.load_state_dict(int4_in_int8(4)[0].to(device).state_dict(), assign=True),
        lambda: layer.w[0].fill_(100),  # No longer int4.
        lambda: setattr(layer.w, "data", -layer.w),
        lambda: (layer.s.data.neg_(), torch.autograd.graph.increment_version(layer.s)),
    ]
    for count, change in enumerate(changes, start=1):
        change()
        assert_near([ours(x), ours(x)], [layer(x)] * 2)
        assert len(packs) == count


def test_a_fused_optimizers_step_is_seen(packs):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    ours, optimizer = compiled(model, pack=True), torch.optim.AdamW(model[1].parameters(), lr=1, fused=True)
    ours(x)
    model[1].weight.grad = torch.ones(8, 8)
    optimizer.step()
    torch.testing.assert_close([ours(x), ours(x)], [model(x)] * 2)
    assert len(packs) == 3


def test_weights_that_cannot_be_watched_are_not_packed(packs):
    x = torch.randn(2, 8)
    with torch.inference_mode():
        layer = nn.Linear(8, 8)
        ours = compiled(layer, pack=True)
        with pytest.warns(match="inference mode"):
            ours(x)
        layer.weight.neg_()
        torch.testing.assert_close(ours(x), layer(x))
    assert packs == []


def test_activations_at_a_fixed_address_are_no_weights(packs):
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    torch._dynamo.mark_static_address(x)
    ours = compiled(layer, pack=True)
    for _ in range(2):
        torch.testing.assert_close(ours(x.neg_()), layer(x))
    assert len(packs) == 1


def test_packed_weights_go_with_their_module():
    layer = nn.Linear(8, 8)
    compiled(layer, pack=True)(torch.randn(2, 8))
    assert len(weights._BY_FIRST_WEIGHT) == 1
    layer.weight = nn.Parameter(torch.randn(8, 8))
    gc.collect()
    assert len(weights._BY_FIRST_WEIGHT) == 0


def test_inductors_cuda_graphs_see_changed_weights(gpu):
    layer, (x,) = placed(int4_in_int8, 8, gpu)
    ours = torch.compile(layer, backend="fusemm", options={"pack": True, "triton.cudagraphs": True})
    fusemm.torch.warm_up(lambda tokens: ours(x), [8], progress=False)
    for _ in range(2):
        for _ in range(4):
            assert_near(ours(x), layer(x))
        layer.w.copy_(layer.w.flip(0))
    layer.w.fill_(100)
    with pytest.raises(fusemm.Error, match=re.escape("torch.compiler.reset()")):
        ours(x)


def test_by_default_inductors_cuda_graphs_see_any_write(gpu):
    layer, (x,) = placed(int4_in_int8, 8, gpu)
    ours = torch.compile(layer, backend="fusemm", mode="reduce-overhead")
    for _ in range(4):
        assert_near(ours(x), layer(x))
        layer.w.data.mul_(-2)


def test_a_capture_survives_weights_that_are_not_yet_packed(gpu):
    layer, (x,) = placed(int4_in_int8, 8, gpu)
    ours, graph = compiled(layer, pack=True), torch.cuda.CUDAGraph()
    ours(x)
    with torch.cuda.graph(graph):
        y = ours(x)
        torch.autograd.graph.increment_version(layer.s)
        with pytest.raises(fusemm.Error, match="capture"):
            ours(x)
    x.neg_()
    graph.replay()
    assert_near(y, layer(x))
