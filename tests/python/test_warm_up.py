"""warm_up, and explain for PyTorch: what they find, and that they leave nothing behind."""

import copy
import dataclasses
import functools
import os
import shutil
import tempfile
import types

import fusemm
import fusemm.torch as ft
import numpy as np
import pytest
import torch
from fusemm import _core, _warm_up
from fusemm.torch import _backup, _runtime
from fusemm.torch import _warm_up as torch_warm_up
from layers import BLOCKS, assert_same_bits, randn
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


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


@pytest.mark.parametrize("trial", [warm_up, warm_up_compiled])
def test_a_class_may_keep_its_lazy_weight_under_any_name(trial):
    class Lazy:
        _packed = None

        def __call__(self, x):
            if self._packed is None:
                self._packed = ft.pack(w)
            return ft.linear(x, self._packed)

    w, x, layer = randn(16, 128), randn(3, 128), Lazy()
    trial(layer, x)
    assert_same_bits(layer(x), Lazy()(x))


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


def limit(monkeypatch, memory, disk=None):
    monkeypatch.setattr(_backup, "_MOST_BYTES_IN_MEMORY", memory)
    monkeypatch.setattr(_backup, "_PIECE_BYTES", 96)
    if disk is not None:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=disk))


def test_a_large_models_weights_leave_room_for_its_state(monkeypatch):
    limit(monkeypatch, memory=4096, disk=0)
    model = ft.quantize(nn.Sequential(*(nn.Linear(16, 16) for _ in range(32))), "int4", skip=["0", "1", "2", "3"])
    cache = torch.ones(32, 16)
    warm_up(lambda x: cache.copy_(model(x)[0]), torch.zeros(1, 16))
    assert (cache == 1).all()


def test_an_error_in_the_step_leaves_nothing_either():
    model = Stateful()
    with pytest.raises(ValueError, match="x has shape"):
        ft.warm_up(lambda m: model(torch.randn(2, 16 * m)), 2, progress=False)
    assert model.cache.length == 0 and not model.cache.keys.any()


@pytest.mark.parametrize("trial", TRIALS)
def test_state_goes_back_that_is_too_large_to_copy_in_memory(trial, monkeypatch, tmp_path):
    limit(monkeypatch, memory=16)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, x = Stateful(), torch.randn(3, 16)
    model.cache.keys.normal_()
    untouched = copy.deepcopy(model)
    trial(model, x)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert torch.equal(model.cache.keys, untouched.cache.keys) and (model.cache.length, model.first_peak) == (0, None)
    assert not any(path.is_file() for path in tmp_path.iterdir())


def test_the_file_of_copies_is_closed_and_holds_any_size(monkeypatch, device):
    limit(monkeypatch, memory=0)
    caches = [torch.arange(1, size + 1, device=device).to(torch.int8) for size in (0, 1, 7, 96, 97, 1000)]
    expected, files = copy.deepcopy(caches), len(os.listdir("/proc/self/fd"))
    ft.warm_up(lambda m: [cache[-1:].add_(m) for cache in caches], 1, progress=False)
    assert all(map(torch.equal, caches, expected))
    assert device != "cpu" or len(os.listdir("/proc/self/fd")) == files


@pytest.mark.parametrize("write", [lambda c: c[-1:].neg_(), lambda c: c.copy_(c.roll(2))], ids=["last", "order"])
@pytest.mark.parametrize("size", [24, 25])
def test_with_no_room_for_a_copy_a_write_is_an_error_and_a_read_is_none(write, size, monkeypatch):
    limit(monkeypatch, memory=0, disk=0)
    with torch.inference_mode():
        cache = torch.arange(float(size))
        ft.warm_up(lambda m: cache.sum(), 1, progress=False)
        with pytest.raises(fusemm.Error, match=f"cannot be put back.* {4 * size} bytes.*TMPDIR"):
            ft.warm_up(lambda m: write(cache), 1, progress=False)


def test_packed_weights_are_copied_only_when_they_are_loaded_over(monkeypatch, device):
    limit(monkeypatch, memory=0)
    model, other = (ft.quantize(nn.Linear(32, 16, bias=False, device=device), "int4") for _ in range(2))
    x, files, open_file = torch.randn(2, 32, device=device), [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(1) or open_file(**options))
    expected = model(x)
    ft.warm_up(lambda m: model(torch.ones(m, 32, device=device)), 2, progress=False)
    assert not files
    ft.warm_up(lambda m: model.load_state_dict(other.state_dict()), 2, progress=False)
    assert files and torch.equal(model(x), expected)


class OwnParameter(nn.Parameter):
    pass


HOLDERS = {
    "quantized": (lambda: ft.quantize_tensor(torch.ones(4, 4)), lambda held: held.scale),
    "subclass": (lambda: OwnParameter(torch.ones(4)), lambda held: held),
    "wrapper": (lambda: TwoTensor(torch.ones(4), torch.ones(4)), lambda held: held.b),
    "sparse": (lambda: torch.eye(4).to_sparse(), lambda held: held),
    "compressed": (lambda: torch.eye(4).to_sparse_csr(), lambda held: held),
    "reversed array": (lambda: np.arange(24.0).reshape(4, 6)[::-1, ::2], lambda held: held),
    "array of arrays": (lambda: np.array([np.ones(2), None], dtype=object), lambda held: held[0]),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", HOLDERS)
def test_state_goes_back_whatever_holds_it(kind, monkeypatch):
    limit(monkeypatch, memory=0)
    make, part = HOLDERS[kind]
    held = make()
    ft.warm_up(lambda m: part(held).__imul__(3), 1, progress=False)
    got, expected = (each.to_dense() if torch.is_tensor(each) else each for each in (part(held), part(make())))
    assert (got == expected).all()


def test_state_goes_back_in_an_installed_program_and_in_its_other_modules():
    state = types.ModuleType("server.state")
    state.__file__, state.cache = "site-packages/server/state.py", torch.ones(4)
    program = {"__name__": "server.main", "state": state, "mean": torch.ones(4)}
    exec(compile("def step(m): state.cache.mul_(2), mean.mul_(2)", "site-packages/server/main.py", "exec"), program)
    ft.warm_up(program["step"], 1, progress=False)
    assert (state.cache == 1).all() and (program["mean"] == 1).all()


@pytest.mark.parametrize("trial", [warm_up, warm_up_compiled])
def test_a_lazy_module_is_lazy_again(trial):
    def run(before):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(8), nn.LazyLinear(4), nn.LazyBatchNorm1d())
        before(lambda x: model(x.repeat(2, 1)), torch.ones(2, 8))
        return model(torch.randn(3, 8)), model.state_dict()

    torch.testing.assert_close(run(trial), run(lambda *_: None), rtol=0, atol=0)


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
