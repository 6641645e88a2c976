"""Quantized layers in plain PyTorch, as users write them."""

import torch
import torch.nn.functional as F
from fusemm.torch import E2M1, NF4
from torch import nn

E4M3 = torch.float8_e4m3fn
BF16 = torch.bfloat16
N, K, GROUP = 256, 256, 128


class Layer(nn.Module):
    """`forward(self, *inputs)`, with the keywords as buffers."""

    def __init__(self, forward, **buffers):
        super().__init__()
        self.function = forward
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def fp8(*shape):
    return (torch.randn(shape) * 50).clamp(-448, 448).to(E4M3)


def half(*shape):
    return torch.randn(shape).to(BF16)


def scales(*shape, mean, dtype=torch.float32):
    return (mean * (0.5 + torch.rand(shape))).to(dtype)


def codes(low, high, *shape, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, dtype=dtype)


def group_scales(*shape):
    return scales(*(shape or (N, K // GROUP)), mean=1 / 70, dtype=BF16)


def fp8_per_tensor(m):
    def forward(self, x):
        y = F.linear(x.to(BF16) * self.sx, self.w.to(BF16) * self.sw, self.bias).relu()
        return (y / self.so).clamp(-448, 448).to(E4M3), y.abs().max().float()

    numbers = {"sx": torch.tensor(1 / 50), "sw": torch.tensor(1 / 800), "so": torch.tensor(1 / 64)}
    return Layer(forward, w=fp8(N, K), bias=half(N), **numbers), (fp8(m, K),)


def fp8_per_row(m):
    def forward(self, x, sx, residual):
        return residual + F.gelu((x.float() * sx) @ (self.w.float() * self.sw[:, None]).T).to(BF16)

    return Layer(forward, w=fp8(N, K), sw=scales(N, mean=1 / 800)), (fp8(m, K), scales(m, 1, mean=1 / 50), half(m, N))


def fp8_blocks_gated_and_requantized(m):
    def forward(self, x, sx):
        x = (x.float().unflatten(-1, (-1, GROUP)) * sx[..., None]).flatten(-2)
        w = self.w.float() * self.sw.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        gate, up = (x @ w.T).chunk(2, dim=-1)
        blocks = (F.silu(gate) * up).unflatten(-1, (-1, GROUP))
        scale = blocks.abs().max(dim=-1, keepdim=True).values.clamp(min=1e-4) / 448
        return (blocks / scale).to(E4M3).flatten(-2), scale.squeeze(-1)

    layer = Layer(forward, w=fp8(2 * N, K), sw=scales(2 * N // GROUP, K // GROUP, mean=1 / 800))
    return layer, (fp8(m, K), scales(m, K // GROUP, mean=1 / 50))


def scaled_mm(m):
    def forward(self, x):
        y = torch._scaled_mm(x, self.w.T, self.sx, self.sw, self.bias, out_dtype=BF16, use_fast_accum=True)
        return F.gelu(y, approximate="tanh")

    return Layer(forward, w=fp8(N, K), bias=half(N), sx=torch.tensor(1 / 50), sw=torch.tensor(1 / 800)), (fp8(m, K),)


def int4_in_int8(m):
    def forward(self, x):
        return F.silu(F.linear(x, self.w.to(x.dtype) * self.s.repeat_interleave(GROUP, dim=1)))

    return Layer(forward, w=codes(-8, 7, N, K), s=group_scales()), (half(2, m, K),)


def int4_from_bytes(m):
    def forward(self, x):
        w = torch.stack([self.w & 15, self.w >> 4], dim=-1).reshape(N, -1, GROUP).to(BF16)
        return x @ ((w - self.z[..., None]) * self.s[..., None]).reshape(N, K).T

    w, z = codes(0, 255, N, K // 2, dtype=torch.uint8), codes(0, 15, N, K // GROUP, dtype=torch.uint8)
    return Layer(forward, w=w, z=z, s=group_scales()), (half(m, K),)


def int4_by_assignment(m):
    def forward(self, x):
        w = torch.empty(N, K, dtype=torch.int8, device=x.device)
        w[:, 0::2] = (self.w % 16).to(torch.int8) - 8
        w[:, 1::2] = (self.w // 16).to(torch.int8) - 8
        return x @ (w.view(N, -1, GROUP) * self.s[:, :, None]).view(N, K).T

    return Layer(forward, w=codes(0, 255, N, K // 2, dtype=torch.uint8), s=group_scales()), (half(m, K),)


def int4_from_words(m):
    def forward(self, x):
        shifts = torch.tensor([0, 4, 8, 12, 16, 20, 24, 28], dtype=torch.int32, device=x.device)
        w = (torch.bitwise_right_shift(self.w[:, None, :], shifts[:, None]) & 0xF).reshape(-1, GROUP, N)
        z = ((self.z[:, :, None] >> self.shifts) & 0xF).reshape(-1, 1, N)
        return torch.matmul(x, (self.s[:, None, :] * (w - z)).reshape(K, N))

    words = [codes(-(2**31), 2**31 - 1, *shape, dtype=torch.int32) for shape in ((K // 8, N), (K // GROUP, N // 8))]
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    return Layer(forward, w=words[0], z=words[1], shifts=shifts, s=group_scales(K // GROUP, N)), (half(m, K),)


def nibbles(pairs):
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def in_groups(values, scale):
    return (values.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)


def fp4_layer(forward, scale=None, **buffers):
    """By default with the exponents of MXFP4."""
    scale = codes(120, 123, N, K // 32, dtype=torch.uint8) if scale is None else scale
    return Layer(forward, **{"w": codes(0, 255, N, K // 2, dtype=torch.uint8), "s": scale, **buffers})


def mxfp4_by_a_list(m):
    def forward(self, x):
        values = torch.tensor(E2M1, dtype=BF16, device=x.device)[nibbles(self.w).long()]
        return F.linear(x, values * self.s.view(torch.float8_e8m0fnu).to(BF16).repeat_interleave(32, dim=1))

    return fp4_layer(forward), (half(m, K),)


def mxfp4_by_a_buffer_and_exp2(m):
    def forward(self, x):
        w = in_groups(self.table[nibbles(self.w).int()], torch.exp2(self.s.float() - 127))
        y = F.linear(x, w.to(BF16), self.bias)
        gate, up = y[:, 0::2].clamp(max=7), y[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    return fp4_layer(forward, table=torch.tensor(E2M1), bias=half(N)), (half(m, K),)


def mxfp4_by_assignment_and_ldexp(m):
    def forward(self, x):
        blocks, w = self.w.view(N, -1, 16), x.new_empty(N, K // 32, 32)
        w[..., 0::2] = self.table[(blocks & 0x0F).long()]
        w[..., 1::2] = self.table[(blocks >> 4).long()]
        return F.linear(x, torch.ldexp(w, self.s.int()[..., None] - 127).to(BF16).view(N, K))

    return fp4_layer(forward, table=torch.tensor(E2M1, dtype=BF16)), (half(m, K),)


def mxfp4_from_words(m):
    def forward(self, x):
        places = self.w[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=x.device) & 15
        values = self.table.index_select(0, places.flatten()).view(N, K)
        return F.linear(x, in_groups(values, 2.0 ** (self.s.float() - 127)).to(BF16))

    words = codes(-(2**31), 2**31 - 1, N, K // 8, dtype=torch.int32)
    return fp4_layer(forward, w=words, table=torch.tensor(E2M1)), (half(m, K),)


def nvfp4_by_sign_and_magnitude(m):
    def forward(self, x):
        w = nibbles(self.w)
        values = self.table[(w & 7).long()] * torch.where((w & 8).bool(), -1.0, 1.0)
        return F.linear(x, in_groups(values, self.s.float() / self.whole).to(BF16))

    buffers = {"table": torch.tensor(E2M1[:8]), "whole": torch.tensor(4000.0)}
    return fp4_layer(forward, scales(N, K // 16, mean=100, dtype=E4M3), **buffers), (half(m, K),)


def nvfp4_by_embedding(m):
    def forward(self, x):
        values = F.embedding(nibbles(self.w).long(), self.table[:, None]).squeeze(-1)
        return F.linear(x, (in_groups(values, self.s.float()) * self.whole).to(BF16))

    buffers = {"table": torch.tensor(E2M1), "whole": torch.tensor(1 / 4000)}
    return fp4_layer(forward, scales(N, K // 16, mean=100, dtype=E4M3), **buffers), (half(m, K),)


def nf4_divided_by_its_scales(m):
    def forward(self, x):
        return F.linear(x, self.table.to(BF16)[self.w.long()] / self.s.repeat_interleave(64, dim=1))

    w, s = codes(0, 15, N, K, dtype=torch.uint8), scales(N, K // 64, mean=8, dtype=BF16)
    return Layer(forward, w=w, s=s, table=torch.tensor(NF4)), (half(m, K),)


def two_weights_gated(m):
    def forward(self, x):
        return F.silu(F.linear(x, self.gate)) * F.linear(x, self.up)

    return Layer(forward, gate=half(N, K) / 16, up=half(N, K) / 16), (half(2, m, K),)


def gated_by_unbind(m):
    def forward(self, x):
        gate, up = F.linear(x, self.w).unflatten(-1, (2, N)).unbind(-2)
        return F.gelu(gate) * up

    return Layer(forward, w=half(2 * N, K) / 16), (half(2, m, K),)


def gated_by_glu(m):
    return Layer(lambda self, x: F.glu(F.linear(x, self.w)), w=half(2 * N, K) / 16), (half(m, K),)


def int8_sums(m):
    def forward(self, x, sx):
        return (torch._int_mm(x, self.w.T) * (sx * self.sw)).to(BF16)

    layer = Layer(forward, w=codes(-128, 127, N, K), sw=scales(N, mean=1e-3))
    return layer, (codes(-128, 127, m, K), scales(m, 1, mean=1e-2))


def batched(m):
    def forward(self, a, b, c):
        return torch.baddbmm(c, a, b.mT, beta=0.3, alpha=0.1).sigmoid()

    return Layer(forward), (half(3, m, 64), half(3, 32, 64), half(3, 1, 32))


# These look their codes up in a table.
TABLES = {
    mxfp4_by_a_list: "f4e2m1fn",
    mxfp4_by_a_buffer_and_exp2: "each of two f4e2m1fn",
    mxfp4_by_assignment_and_ldexp: "f4e2m1fn",
    mxfp4_from_words: "f4e2m1fn",
    nvfp4_by_sign_and_magnitude: "f4e2m1fn",
    nvfp4_by_embedding: "f4e2m1fn",
    nf4_divided_by_its_scales: "table",
}
# Each is one step, with these in the description of its operands.
SPELLINGS = {
    fp8_per_tensor: "f8e4m3fn",
    fp8_per_row: "f8e4m3fn",
    fp8_blocks_gated_and_requantized: "f8e4m3fn",
    scaled_mm: "fast",
    int4_in_int8: "s4",
    int4_from_bytes: "u4",
    int4_by_assignment: "u4 (scale per 1 x 128, zero point 8)",
    int4_from_words: "u4",
    two_weights_gated: "bf16",
    gated_by_unbind: "each of two bf16",
    gated_by_glu: "each of two bf16",
    int8_sums: "s8",
    batched: "bf16",
    **TABLES,
}
