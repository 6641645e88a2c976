"""float32 is as exact as PyTorch's own matmuls are set to be."""

import fusemm.torch as ft
import pytest
import torch
from fusemm.torch import _runtime
from layers import assert_close, exact, operands, randn

X, W, EXPERTS = (randn(*shape, dtype=torch.float32) for shape in [(8, 64), (32, 64), (2, 64, 64)])
CHOICES = torch.zeros(8, 1, dtype=torch.int32)
EAGER = {"backend": "fusemm", "options": {"fallback": "eager"}}

CALLS = {
    "linear": lambda: ft.linear(X, W),
    "packed": lambda: ft.linear(X.bfloat16(), ft.pack(W)),
    "quantized": lambda: ft.linear(X, ft.quantize_int4(W)),
    "grouped": lambda: ft.grouped_linear(X, EXPERTS, torch.tensor([3, 5])),
    "batch": lambda: ft.batch_matmul(EXPERTS, EXPERTS),
    "experts": lambda: ft.expert_layer(X, CHOICES, X[:, :1], EXPERTS, EXPERTS[..., :32]),
    "compiled operator": torch.compile(lambda: ft.linear(X, W), backend="aot_eager"),
    "compiled matmul": torch.compile(lambda: X @ W.T, **EAGER),
}
SWITCHES = {
    "allow_tf32": lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
    "matmul_precision": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
    "fp32_precision": lambda on: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if on else "ieee"),
}


@pytest.fixture(params=SWITCHES)
def allow_tf32(request):
    if request.param == "fp32_precision" and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this PyTorch has only the older settings")
    yield SWITCHES[request.param]
    torch.set_float32_matmul_precision("highest")


def keeps_every_bit(call):
    with _runtime.recording() as records:
        call()
    traces = [record.trace() for record in records]
    (answer,) = {"highest" in str(trace.graph) for trace in traces if trace.has_matmul}
    return answer


@pytest.mark.parametrize("name", CALLS)
def test_each_call_follows_the_setting_of_its_moment(name, allow_tf32):
    for is_allowed in False, True, False:
        allow_tf32(is_allowed)
        assert keeps_every_bit(CALLS[name]) != is_allowed


def test_a_precision_that_is_asked_for_and_narrow_operands_ignore_the_setting(allow_tf32):
    x, weight = operands("int4", (3, 128), (32, 128))
    for is_allowed in False, True:
        allow_tf32(is_allowed)
        assert keeps_every_bit(lambda: ft.linear(X, W, precision="highest"))
        assert not keeps_every_bit(lambda: ft.linear(X, W, precision="fast"))
        assert not keeps_every_bit(lambda: ft.linear(x, weight))


def test_a_warm_call_is_exact_again_once_tf32_is_off(allow_tf32, device):
    x, weight = (randn(rows, 256, device=device, dtype=torch.float32) for rows in (64, 128))
    for is_allowed in False, True, False:
        allow_tf32(is_allowed)
        assert_close(ft.linear(x, weight), exact(x) @ exact(weight).T, 1e-3 if is_allowed else 1e-6)


def test_autocast_leaves_the_operators_types_alone(device):
    x, weight = X.to(device), W.to(device)
    with torch.autocast(device):
        y = ft.linear(x, weight)
    assert y.dtype == torch.float32
    assert_close(y, exact(x) @ exact(weight).T, 1e-6)
