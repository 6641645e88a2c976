"""warm_up, and explain for PyTorch: what they find, and that they leave nothing behind."""

import copy
import dataclasses
import functools
import types

import fusemm
import fusemm.torch as ft
import numpy as np
import pytest
import torch
from fusemm import _core, _warm_up
from fusemm.torch import _rollback, _runtime
from fusemm.torch import _warm_up as torch_warm_up
from layers import BLOCKS, assert_same_bits, randn
from torch import nn


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def warm_up(function, x):
    ft.warm_up(lambda m: function(x[:m]), len(x), progress=False)


def warm_up_compiled(function, x):
    warm_up(torch.compile(function, backend="fusemm", options={"fallback": "eager"}), x[:2])


def explain_with_a_graph_break(function, x):
    def broken(x):
        torch._dynamo.graph_break()
        return function(x)

    assert fusemm.explain(broken, x).steps


TRIALS = [warm_up, warm_up_compiled, fusemm.explain, explain_with_a_graph_break]


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("trial", TRIALS)
def test_what_is_made_lazily_is_right(trial, device):
    w, x = randn(16, 128, device=device), randn(3, 128, device=device)

    def make():
        return ft.pack(ft.quantize_int4(w)), ft.linear(w, w)[0] * 2

    cached = torch.compiler.disable(functools.cache(make))
    trial(lambda x: ft.linear(x, *cached()), x)
    assert_same_bits(ft.linear(x, *cached()), ft.linear(x, *make()))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.randn(8, 16)), nn.BatchNorm1d(8)
        self.cache = types.SimpleNamespace(keys=torch.zeros(64, 8), length=0, values=[])
        self.first_peak = None

    def forward(self, x):
        y = self.norm(ft.linear(x, self.weight).repeat(2, 1))[: len(x)] + torch.rand(8)
        self.cache.keys[self.cache.length : self.cache.length + len(x)] = y
        self.cache.length += len(x)
        self.cache.values.append(y)
        if self.first_peak is None:
            self.first_peak = y.amax()
            self.weight.mul_(2)
        return y / self.first_peak


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trial", TRIALS)
def test_a_models_state_and_the_generator_are_left_as_they_were(trial, mode):
    with mode():
        model, x = Stateful(), torch.randn(3, 16)
        untouched, generator = copy.deepcopy(model), torch.get_rng_state()
        trial(model, x)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert not model.cache.keys.any() and (model.cache.length, model.cache.values, model.first_peak) == (0, [], None)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_functions_own_flags_go_back_with_the_state_that_they_stand_for(device):
    weight, is_doubled, log = torch.ones(4, 4, device=device), False, []
    triple = functools.cache(lambda: weight.mul_(3))

    def step(m):
        nonlocal is_doubled
        log.append(m)
        if not is_doubled:
            weight.data, is_doubled = weight * 2, True
        return ft.linear(weight[:m], triple())

    ft.warm_up(step, 2, progress=False)
    assert log == [1, 2] and (weight == 1).all()
    assert (step(1) == 4 * 36).all()


@pytest.mark.parametrize("place", ["variable", "dict", "list", "slot", "new slot", "class", "array"])
def test_state_goes_back_wherever_it_is_kept(place):
    @dataclasses.dataclass(slots=True)
    class Slots:
        mean: torch.Tensor
        peak: torch.Tensor = dataclasses.field(init=False)

    class Shared:
        mean = torch.ones(4)

    mean, by_name, by_layer, slots, array = (
        Shared.mean,
        {"mean": Shared.mean},
        [Shared.mean],
        Slots(Shared.mean),
        np.ones(4),
    )

    def step(m):
        nonlocal mean
        y = ft.linear(torch.zeros(m, 4), torch.eye(4))[0]
        match place:
            case "variable":
                mean = y
            case "dict":
                by_name["mean"] = y
            case "list":
                by_layer[0] = y
            case "slot":
                slots.mean = y
            case "new slot":
                slots.peak = y
            case "class":
                Shared.mean = y
            case "array":
                array[:] = y.numpy()

    ft.warm_up(step, 2, progress=False)
    assert all(kept.all() for kept in (mean, by_name["mean"], by_layer[0], slots.mean, Shared.mean, array))
    assert not hasattr(slots, "peak")


def test_a_large_models_weights_leave_room_for_its_state(monkeypatch):
    monkeypatch.setattr(_rollback, "_MOST_BYTES_COPIED", 4096)
    model = ft.quantize(nn.Sequential(*(nn.Linear(16, 16) for _ in range(32))), "int4", skip=["0", "1", "2", "3"])
    cache = torch.ones(32, 16)
    warm_up(lambda x: cache.copy_(model(x)[0]), torch.zeros(1, 16))
    assert (cache == 1).all()


def test_an_error_in_the_step_leaves_nothing_either():
    model = Stateful()
    with pytest.raises(ValueError, match="x has shape"):
        ft.warm_up(lambda m: model(torch.randn(2, 16 * m)), 2, progress=False)
    assert model.cache.length == 0 and not model.cache.keys.any()


def test_where_a_tensor_is_too_large_to_put_back_everything_stays(monkeypatch):
    monkeypatch.setattr(_rollback, "_MOST_BYTES_COPIED", 256)
    model, x = Stateful(), torch.randn(2, 16)
    with pytest.warns(RuntimeWarning, match="too large to put back"):
        warm_up(model, x)
    assert model.first_peak is not None


def test_a_lazy_module_stays_whole():
    model, x = nn.LazyLinear(4), torch.randn(2, 8)
    warm_up(model, x)
    torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)


def test_explain_runs_nothing_of_a_whole_graph(monkeypatch):
    monkeypatch.setattr(_core, "compile", lambda *_: pytest.fail("a program was compiled"))
    w, cache = randn(16, 128), torch.ones(3, 16)
    explanation = fusemm.explain(lambda x: cache.copy_(ft.linear(x, w) @ w @ w.T), randn(3, 128), target="sm_90")
    assert [step["kind"] for step in explanation.steps] == ["matmul"] * 3
    assert (cache == 1).all()


def test_explain_follows_the_branch_and_the_sizes_that_true_values_give():
    def model(x, w):
        y = ft.linear(x, w)
        return ft.linear(y[y[:, 0] > 0], w) if y.any() else y

    w = torch.eye(16, dtype=torch.bfloat16)
    steps = fusemm.explain(model, w[[0, 0, 0, 1, 2]], w).steps
    assert steps[1]["operands"] == fusemm.explain(ft.linear, w[:3], w).steps[0]["operands"]


def test_explain_sees_into_a_branch_and_works_with_gradients_on():
    x, layer = torch.ones(2, 8), nn.Linear(8, 8)
    assert (
        len(fusemm.explain(lambda x: torch.cond(x.sum() > 0, lambda x: ft.rms_norm(x), lambda x: -x, (x,)), x).steps)
        == 1
    )
    with torch.enable_grad():
        assert len(fusemm.explain(layer, x).steps) == 1
        assert torch.is_grad_enabled()


def test_two_runs_foretell_the_calls_of_every_other_count(monkeypatch):
    w, experts = randn(64, 128), (randn(2, 64, 64), randn(2, 64, 32))
    foretold = {}

    def step(m):
        x = ft.linear(ft.quantize_tensor(randn(2 * m, 256)[:, 128:], BLOCKS), w)
        return x if m < 4 else ft.expert_layer(x, torch.zeros(2 * m, 1, dtype=torch.int32), x[:, :1], *experts)

    def compile_ahead(add_graphs, counts, progress):
        for m in counts:
            foretold[m] = graphs = []
            add_graphs(m, lambda graph, options, graphs=graphs: graphs.append(str(graph)))

    monkeypatch.setattr(torch_warm_up, "compile_ahead", compile_ahead)
    ft.warm_up(step, [1, 2, 3, 5, 8, 9, 30], progress=False)
    assert sorted(foretold) == [3, 5, 8, 9, 30]
    for m in 3, 9, 30:
        with _runtime.recording() as records:
            step(m)
        assert foretold[m] == [str(record.trace().graph) for record in records]


def test_a_record_keeps_strides_and_alignment():
    for x in randn(8, 32)[:, 1:17], randn(16, 8).T, randn(1, 16).expand(8, 16), randn(0, 16):
        layout = _runtime.Layout.of(x)
        assert _runtime.Layout.of(layout.on_meta()) == layout


@pytest.mark.parametrize("kind", ["fp8", "experts"])
def test_warm_up_finds_the_kernels_of_counts_that_it_does_not_try(kind):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def add_graphs(m, add):
        with _runtime.recording() as records:
            if kind == "fp8":
                ft.linear(ft.quantize_tensor(meta(m, 640)), ft.quantize_tensor(meta(256, 640)))
            else:
                ft.expert_layer(
                    meta(m, 64), meta(m, 3, dtype=torch.int32), meta(m, 3), meta(4, 128, 64), meta(4, 64, 64)
                )
        for trace in (record.trace() for record in records):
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
