"""After `quantize` a model computes what its code says: fusion rests on proof, and gives way to later changes."""

import copy
import gc
import importlib
import inspect
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from fusemm.torch import QuantizedLinear, quantize
from fusemm.torch._models import layers
from tiny_models import count_calls, error, matmuls, quantized_and_reference, tiny_model, tokens, transformers
from torch import nn

ACTIVATION = F.silu


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def matmuls_in(graph):
    """Where `feed_forward` has the output projection."""
    counts = {"fusemm.linear": 1, "fusemm.project_qkv": 1, "fusemm.feed_forward": 3}
    return sum(count for node in graph.nodes for name, count in counts.items() if name in str(node.target))


def compiled(function, graphs):
    return torch.compile(function, fullgraph=True, backend=lambda module, _: graphs.append(module.graph) or module)


class Mlp(nn.Module):
    def __init__(self, formula=None):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.act, self.drop, self.formula = nn.GELU(), nn.Dropout(1.0), formula
        self.is_shifted, self.log = False, []

    def body(self, x):
        return self.drop(self.down(self.act(self.gate(x)) * self.up(x)))

    def forward(self, states):
        if self.formula is None:
            return self.body(states)
        return self.formula(self, states)


def gate_overwritten_and_used_again(m, x):
    gate = m.gate(x)
    return m.down(F.relu(gate, inplace=True) * gate.sigmoid() * m.up(x))


def gate_overwritten_and_used_as_it_was(m, x):
    gate = m.gate(x)
    _ = F.relu(gate, inplace=True)
    return m.down(F.silu(gate) * m.up(x))


def input_overwritten(m, x):
    y = m.body(x)
    x *= 2
    return y


def logged(m, x):
    m.log.append(1)
    return m.body(x)


def multiplied_in_place(m, x):
    hidden = F.silu(m.gate(x), inplace=True)
    hidden *= m.up(x)
    return m.down(hidden)


@pytest.mark.parametrize(
    ("formula", "is_fused"),
    [
        (lambda m, x: m.body(x - x.mean(0) if len(x) > 1 else x), False),
        (lambda m, x: m.body(x.clamp(-1, 1) if x.dtype == torch.float32 else x), False),
        (lambda m, x: m.body(x / 2 if x.max() < 9 else x), False),
        (lambda m, x: m.body(x + 1 if m.is_shifted else x), False),
        (lambda m, x: m.body(x.nan_to_num()), False),
        (lambda m, x: m.body(x.reshape(1, -1, 32)), False),
        (lambda m, x: m.body(x).clamp(max=1e9), False),
        (lambda m, x: m.down(F.dropout(m.up(x).relu(), 1.0)), False),
        (gate_overwritten_and_used_again, False),
        (gate_overwritten_and_used_as_it_was, False),
        (input_overwritten, False),
        (logged, False),
        (multiplied_in_place, True),
        (lambda m, x: m.down(m.up(x) * torch.relu(m.gate(x))), True),
        (None, True),
    ],
)
def test_an_mlp_is_fused_only_where_its_trace_proves_its_form(formula, is_fused):
    model, reference = quantized_and_reference(Mlp(formula).eval(), "int4")
    model.is_shifted = reference.is_shifted = True
    x, same_x = (torch.randn(1, 6, 1, 32) + 2).repeat(2, 1, 1, 1)
    got, expected = model(x), reference(same_x)
    assert len(matmuls(model)) == (2 if is_fused else 3)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(x, same_x) and model.log == reference.log


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "swish", "relu", "relu2"]
)
def test_each_spelling_of_an_activation_is_fused_and_compiles(name):
    original, x, graphs = Mlp().eval(), torch.randn(3, 32) * 3, []
    original.act = transformers.activations.ACT2FN[name]
    model, reference = quantized_and_reference(original, "int4")
    assert error(compiled(model, graphs)(x), reference(x)) < 1e-5
    assert [matmuls_in(graph) for graph in graphs] == [2]


def test_source_that_was_edited_after_its_import_proves_nothing(tmp_path, monkeypatch):
    text = "def formula(m, x):\n    return m.down(m.gate(x).relu() + m.up(x))\n"
    (tmp_path / "edited.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    formula = importlib.import_module("edited").formula
    (tmp_path / "edited.py").write_text(text.replace("+", "*"))
    assert len(matmuls(quantize(Mlp(formula), "int4"))) == 3


class Shifted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer

    def forward(self, x):
        return self.base_layer(x) + 1


def shift_by_patch(module):
    plain = module.forward
    module.forward = lambda *args, **keywords: plain(*args, **keywords) + 1


def swap(module, first, second):
    module._modules[first], module._modules[second] = module._modules[second], module._modules[first]


CHANGES = {
    "hook on up": lambda m: m.up.register_forward_hook(lambda _, xs, y: y + 1),
    "hook on down": lambda m: m.down.register_forward_pre_hook(lambda _, xs: xs[0] + 1),
    "hook on the activation": lambda m: m.act.register_forward_hook(lambda _, xs, y: y + 1),
    "patched MLP": shift_by_patch,
    "patched gate": lambda m: shift_by_patch(m.gate),
    "patched activation": lambda m: shift_by_patch(m.act),
    "patched method": lambda m: setattr(m, "body", lambda x: m.down(m.up(x))),
    "wrapper": lambda m: setattr(m, "gate", Shifted(m.gate)),
    "other activation": lambda m: setattr(m, "act", nn.Tanh()),
    "other setting": lambda m: setattr(m.act, "approximate", "tanh"),
    "swapped layers": lambda m: swap(m, "gate", "up"),
    "dropout": lambda m: m.drop.train(),
    "bias": lambda m: m.up.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_a_fused_mlp_counts(change, device):
    model, reference = quantized_and_reference(Mlp().eval().to(device), "int4")
    x = torch.randn(3, 32, device=device) * 3
    before = model(x)
    for module in model, reference:
        CHANGES[change](module)
    torch.testing.assert_close(model(x), reference(x), rtol=1e-5, atol=1e-5)
    assert not torch.equal(model(x), before)


@pytest.mark.parametrize("change", ["hook on up", "patched MLP", "patched gate", "patched activation", "wrapper"])
def test_an_earlier_change_to_an_mlp_is_kept(change):
    model, x = Mlp().eval(), torch.randn(3, 32)
    CHANGES[change](model)
    expected = model(x)
    assert error(quantize(model, "fp8")(x), expected) < 0.06
    assert len(matmuls(model)) == 3


def test_a_later_change_to_a_class_or_a_global_counts(monkeypatch):
    def formula(m, x):
        return m.down(ACTIVATION(m.gate(x)) * m.up(x))

    (model, reference), x = quantized_and_reference(Mlp(formula), "int4"), torch.randn(3, 32)
    assert len(matmuls(model)) == 2
    monkeypatch.setitem(globals(), "ACTIVATION", torch.tanh)
    assert error(model(x), reference(x)) < 1e-5
    monkeypatch.setattr(Mlp, "forward", lambda _, x: -x)
    assert torch.equal(model(x), -x)


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
@pytest.mark.parametrize("architecture", ["llama", "phi3", "mixtral"])
def test_a_global_hook_sees_every_layer_and_changes_nothing(architecture, scheme, device, monkeypatch):
    model, called = quantize(tiny_model(architecture, torch.float16).to(device), scheme), set()
    expected = model(tokens(device)).logits
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        assert error(model(tokens(device)).logits, expected) < 0.05
    kinds = QuantizedLinear, transformers.activations.SiLUActivation
    assert called >= {module for module in model.modules() if isinstance(module, kinds)}
    calls = count_calls(monkeypatch, layers, "unpaired_linear")
    assert torch.equal(model(tokens(device)).logits, expected) and not calls


def test_a_later_change_to_the_activation_of_experts_counts(device):
    model, reference = quantized_and_reference(tiny_model("mixtral", torch.float16).to(device), "int4")
    for each in model, reference:
        each.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    assert error(model(tokens(device)).logits, reference(tokens(device)).logits) < 0.01


@pytest.mark.parametrize("change", ["patch", "subclass", "gate"])
def test_experts_with_code_of_their_own_stay_unquantized(change):
    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, x, choices, weights):
            return 2 * super().forward(x, choices, weights)

    if change == "patch":
        shift_by_patch(experts)
    elif change == "subclass":
        experts.__class__ = Doubled
    else:
        experts._apply_gate = lambda y: (F.silu(y[..., :160]) * y[..., 160:]).nan_to_num()
    with pytest.warns(UserWarning, match="stays unquantized"):
        quantize(model, "int4")
    assert isinstance(experts.down_proj, nn.Parameter)


def test_layers_that_accelerate_has_wrapped_run_quantized(monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    original = tiny_model("mixtral")
    expected = quantize(copy.deepcopy(original), "int4")(tokens()).logits
    for module in original.modules():
        if list(module.parameters(recurse=False)):
            hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    model, calls = quantize(original, "int4"), count_calls(monkeypatch, layers, "linear")
    assert error(model(tokens()).logits, expected) < 1e-5 and len(calls) == 4


def test_a_fused_module_stays_what_it_was():
    model = tiny_model("gemma2")
    mlp, kind = model.model.layers[0].mlp, type(model.model.layers[0].mlp)
    x, expected = torch.randn(3, 64), quantize(model, "int4")(tokens()).logits
    assert mlp is model.model.layers[0].mlp and isinstance(mlp, kind) and type(mlp).__name__ == kind.__name__
    assert mlp.intermediate_size == 160 and list(inspect.signature(mlp.forward).parameters) == ["x"]
    assert torch.equal(mlp(x=x), mlp(x))
    with pytest.raises(TypeError, match="hidden_states"):
        mlp(hidden_states=x)
    for reference in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(reference(tokens()).logits, expected)


def test_the_weights_of_a_fused_module_are_freed_with_it():
    model = quantize(Mlp(), "int4")
    packed = weakref.ref(model.up.matmul.packed)
    gc.collect()
    del model
    assert packed() is None


class Plain(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class Cleaning(nn.Linear):
    def forward(self, x):
        return F.linear(x.nan_to_num(), self.weight, self.bias)


class Scaled(nn.Linear):
    scale = None

    def forward(self, x):
        if self.scale is None:
            return F.linear(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias) * self.scale


def test_a_subclass_of_linear_is_quantized_only_if_it_is_proven_linear():
    model = quantize(nn.Sequential(*(kind(32, 32) for kind in (Plain, Cleaning, Scaled))), "int4")
    assert [type(layer) for layer in model] == [QuantizedLinear, Cleaning, Scaled]


def test_a_lone_layer_with_a_patched_forward_is_refused():
    shift_by_patch(layer := nn.Linear(32, 32))
    with pytest.raises(ValueError, match="patched forward"):
        quantize(layer, "int4")


class Attention(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 16) for _ in range(3))
        self.between = between

    def forward(self, x):
        x = x.clone()
        q = self.between(self.q_proj(x), x)
        return torch.cat([q, self.k_proj(x), self.v_proj(x)], -1)


def add_in_place(q, x):
    x += 1
    return q


def add_through_numpy(q, x):
    x.numpy()[:] += 1
    return q


def leave_alone(q, x):
    return F.silu(q.view(-1, 16)) * 0.5


WRITES = {
    "operator": add_in_place,
    "view": lambda q, x: q + 0 * x[0].add_(1).sum(),
    "data": lambda q, x: q + 0 * x.data.mul_(2).sum(),
    "out": lambda q, x: q + 0 * torch.add(x, 1, out=x).sum(),
    "inplace": lambda q, x: q + 0 * F.relu(x, True).sum(),
    "numpy": add_through_numpy,
}


@pytest.mark.parametrize("write", WRITES)
def test_layers_whose_input_is_written_between_their_calls_are_not_merged(write):
    (model, reference), x = quantized_and_reference(Attention(WRITES[write]), "int4"), torch.randn(4, 32)
    assert len(matmuls(model)) == 3
    with torch.inference_mode():
        assert error(model(x), reference(x)) < 1e-5


@pytest.mark.parametrize("how", ["eager", "inference_mode", "compile", "export"])
@pytest.mark.parametrize("change", ["none", "function", "hook"])
def test_merged_layers_share_a_matmul_only_while_the_proof_holds(how, change, monkeypatch):
    (model, reference), x, graphs = quantized_and_reference(Attention(leave_alone), "int4"), torch.randn(4, 32), []
    assert len(matmuls(model)) == 1
    for module in model, reference:
        if change == "function":
            module.between = add_in_place
        elif change == "hook":
            module.q_proj.register_forward_hook(lambda _, xs, q: add_in_place(q, xs[0]))
    if how == "compile":
        got, count = compiled(model, graphs)(x), matmuls_in(graphs[0])
    elif how == "export":
        program = torch.export.export(model, (x,))
        got, count = program.module()(x), matmuls_in(program.graph)
    else:
        calls = count_calls(monkeypatch, layers, "linear")
        with torch.inference_mode(how == "inference_mode"):
            got, count = model(x), len(calls)
    assert error(got, reference(x)) < 1e-5 and count == (1 if change == "none" else 3)


@torch.inference_mode()
def test_merged_layers_keep_nothing_for_callers_from_outside():
    (model, reference), x = quantized_and_reference(Attention(leave_alone), "int4"), torch.randn(4, 32)
    model(x)
    for name in "q_proj", "k_proj", "v_proj":
        assert error(getattr(model, name)(input=x), getattr(reference, name)(x)) < 1e-5
        x.numpy()[:] += 1


def test_threads_share_no_results(monkeypatch):
    (model, reference), inputs = quantized_and_reference(Attention(leave_alone), "int4"), torch.randn(2, 4, 32)
    barrier, operator, results = threading.Barrier(2, timeout=30), layers.linear, {}
    monkeypatch.setattr(layers, "linear", lambda *args, **options: (operator(*args, **options), barrier.wait())[0])
    calls = count_calls(monkeypatch, layers, "linear")
    threads = [threading.Thread(target=lambda i=i: results.update({i: model(inputs[i])})) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(calls) == 2 and all(error(results[i], reference(inputs[i])) < 1e-5 for i in range(2))


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_one_graph_of_four_matmuls_serves_all_decoder_layers(architecture):
    model, graphs = quantize(tiny_model(architecture, num_hidden_layers=2), "int4"), []
    blocks = model.transformer.h if architecture == "gpt2" else model.model.layers
    x, rotation = torch.randn(1, 3, 64), (torch.randn(1, 3, 16), torch.randn(1, 3, 16))
    if architecture == "qwen3":  # With these, the layer is fused.
        rotation = model.model.rotary_emb(x, torch.arange(3)[None])
    options = {} if architecture == "gpt2" else {"position_embeddings": rotation}
    forward = compiled(type(blocks[0]).forward, graphs)
    for block in blocks:
        assert torch.equal(forward(block, x, **options), block(x, **options))
    assert [matmuls_in(graph) for graph in graphs] == [4]


def test_a_graph_break_in_attention_leaves_q_k_and_v_merged():
    model, graphs = quantize(tiny_model(), "int4"), []
    attention, rotation = model.model.layers[0].self_attn, torch.randn(2, 1, 3, 16).unbind()
    attention.o_proj.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    fast = torch.compile(attention, backend=lambda module, _: graphs.append(module.graph) or module)
    for x in torch.randn(2, 1, 3, 64):
        assert torch.equal(fast(x, rotation)[0], attention(x, rotation)[0])
    assert sum(map(matmuls_in, graphs)) == 2


def test_an_exported_model_runs_four_matmuls_a_layer():
    model = quantize(tiny_model(), "int4")
    program = torch.export.export(model, (tokens(),), {"use_cache": False})
    assert matmuls_in(program.graph) == 4
    assert torch.equal(program.module()(tokens(), use_cache=False).logits, model(tokens()).logits)


def test_a_compiled_mlp_follows_a_later_change(device):
    (model, reference), graphs = quantized_and_reference(Mlp().eval().to(device), "int4"), []
    fast, x = compiled(model, graphs), torch.randn(3, 32, device=device)
    fast(x)
    for change in "other setting", "wrapper", "dropout":
        for module in model, reference:
            CHANGES[change](module)
        torch.testing.assert_close(fast(x), reference(x), rtol=1e-5, atol=1e-5)
