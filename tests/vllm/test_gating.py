"""An activation moves into the epilogue only where the MLP's own code shows that nothing else needs the halves."""

import checkpoints
import pytest
import ranks
import torch
from fusemm.vllm._gating import fuse_activation
from vllm.model_executor.layers.activation import GeluAndMul, MulAndSilu, SiluAndMul


def plain(self, x):
    return self.act(self.proj(x)[0])


def unpacking(self, x):
    y, _ = self.proj(x)
    return self.act(y) * 2


def scaling_first(self, x):
    return self.act(self.proj(x)[0] * 2)


def reading_twice(self, x):
    y = self.proj(x)[0]
    return self.act(y), y


def sharing_the_activation(self, x):
    return self.act(self.proj(x)[0]), self.act(x)


def branching(self, x):
    y = self.proj(x)[0]
    return self.act(y) if len(x) > 1 else y


def with_an_option(self, x, raw=None):
    y = self.proj(x)[0]
    return y if raw is None else self.act(y)


@pytest.mark.parametrize(
    ("forward", "make_activation", "expected"),
    [
        (plain, SiluAndMul, "silu"),
        (plain, GeluAndMul, "gelu"),
        (unpacking, lambda: GeluAndMul("tanh"), "gelu_tanh"),
        (plain, MulAndSilu, None),
        (scaling_first, SiluAndMul, None),
        (reading_twice, SiluAndMul, None),
        (sharing_the_activation, SiluAndMul, None),
        (branching, SiluAndMul, None),
        (with_an_option, SiluAndMul, None),
    ],
)
def test_fusion(tmp_path, forward, make_activation, expected):
    config = ranks.configure(checkpoints.write(tmp_path, "dense", "gptq"))
    mlp = type("Mlp", (torch.nn.Module,), {"forward": forward})()
    mlp.proj = ranks.build(config).model.layers[0].mlp.gate_up_proj
    mlp.proj.return_bias = True
    with ranks.as_rank(config):
        mlp.act = make_activation()
    fuse_activation(mlp, mlp.proj, mlp.proj.quant_method)
    assert mlp.proj.quant_method.activation == expected
    assert isinstance(mlp.act, torch.nn.Identity) == (expected is not None)
