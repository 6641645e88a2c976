"""With batch_invariant, a row has the same bits in any batch. The CPU runs the same passes, and so tests those."""

import dataclasses

import fusemm
import fusemm.torch as ft
import pytest
import torch
from layers import BLOCKS, E4M3, FORMATS, ROWS, assert_close, assert_same_bits, dtype_of, exact, operands, randn
from test_decoder_operators import angles, norm, plain_feed_forward, projection

COUNTS = {"cpu": (1, 2, 17, 65), "cuda": (1, 2, 16, 17, 64, 65, 257, 700, 2000)}
WIDTH = {"cpu": 256, "cuda": 2048}  # On a GPU, few tokens would split so long a K.


@pytest.fixture(autouse=True)
def _invariant():
    with fusemm.options(batch_invariant=True):
        yield


def pick(x, rows):
    if isinstance(x, ft.Quantized):
        return dataclasses.replace(x, codes=pick(x.codes, rows), scale=x.scale[rows] if x.scale.dim() else x.scale)
    return x.view(torch.uint8)[rows].view(E4M3) if x.dtype == E4M3 else x[rows]


def check(run, *tensors, counts=None):
    """`run` returns a list with a row for each of those of `tensors`. Each count gets other rows, in another order."""
    device = tensors[0].device
    whole = run(*tensors)
    for count in counts or COUNTS[device.type][:-1]:
        rows = torch.randperm(tensors[0].shape[0])[:count].to(device)
        for index, (got, want) in enumerate(zip(run(*(pick(x, rows) for x in tensors)), whole, strict=True)):
            differing = (exact(got) != exact(pick(want, rows))).sum().item()
            assert differing == 0, f"{differing} elements of result {index} differ with {count} rows"
    return whole


def tokens(device, width=None, **more):
    return randn(COUNTS[device][-1], width or WIDTH[device], device=device, **more)


def check_linear(name, device, k, counts=None):
    x, weight = operands(name, (COUNTS[device][-1], k), (WIDTH[device] // 2, k), device)
    packed, bias = ft.pack(weight, input_dtype=dtype_of(x)), randn(weight.shape[0], device=device)
    # float32 shows a difference that a rounding to 16 bits would mostly hide.
    (y,) = check(lambda x: [ft.linear(x, packed, bias, out_dtype=torch.float32)], x, counts=counts)
    assert_close(y, exact(x) @ exact(weight).T + bias, 6e-3)


@pytest.mark.parametrize(
    "name", ["bf16", "fp8-static", "fp8-rows", "fp8-blocks", "int8", "int4", "int4-fp8", "mxfp4", "nvfp4"]
)
def test_linear(name, device):
    check_linear(name, device, WIDTH[device] + 128)  # The parts of K are uneven.


@pytest.mark.parametrize("name", ["bf16", "fp8-rows", "fp8-blocks", "int4", "int4-fp8"])
def test_a_layer_whose_k_is_not_split(name, gpu):
    """On Hopper, `streamed` and `tiled` must then agree."""
    check_linear(name, gpu, 768, counts=(1, 17, 257))


@pytest.mark.parametrize(
    "kernel, name, k",
    [("mma", "int4", 2048), ("mma", "fp8-blocks", 2048), ("portable", "int4", 512), ("", "bf16", 523)],
)
def test_the_other_families(kernel, name, k, gpu):
    with fusemm.options(kernel=kernel):
        check_linear(name, gpu, k, counts=(1, 17, 65))


@pytest.mark.parametrize("quantize", [ROWS, BLOCKS])
def test_a_gated_layer_that_quantizes_its_result(quantize, device):
    weight = ft.pack(ft.quantize_int4(randn(1024, WIDTH[device], device=device) / 16), gate="halves")
    check(lambda x: [ft.linear(x, weight, activation="silu", quantize=quantize)], tokens(device))


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
def test_project_qkv(scheme, device):
    width = WIDTH[device]
    weights = projection(scheme, 4 * 128, width, device, bias=True)
    norms = {"norm": norm(width, device), "q_norm": norm(128, device), "k_norm": norm(128, device)}
    cos, sin = angles(64, 64, device=device)
    scale = torch.tensor(0.03, device=device)

    def run(x, residual, positions):
        keys, values = (torch.zeros(len(x), 1, 1, 128, device=device).to(E4M3) for _ in range(2))
        cache = ft.Cache(keys, values, torch.arange(len(x), device=device), scale, scale)
        options = {"residual": residual, "rope": ft.Rope(cos, sin, positions), "cache": cache, **norms}
        query, _, _, stream = ft.project_qkv(x, weights, heads=2, kv_heads=1, head_size=128, **options)
        return [query, stream, keys, values]

    check(run, tokens(device), tokens(device), torch.randint(64, (COUNTS[device][-1],), device=device))


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
def test_feed_forward(scheme, device):
    width = WIDTH[device]
    weights = projection(scheme, 2 * width, width, device, gate="halves"), projection(scheme, width, width, device)
    options = {"activation": "silu", "norm": norm(width, device), "output": projection(scheme, width, width, device)}
    x, residual = tokens(device), tokens(device)
    (y,) = check(lambda x, residual: ft.feed_forward(x, *weights, residual=residual, **options)[:1], x, residual)
    want = sum(plain_feed_forward(x, *weights, residual=residual, **options))
    assert_close(y, want, 0.02)


@pytest.mark.parametrize("name, inputs", [("int4", None), ("fp8-rows", ROWS), ("fp8-blocks", BLOCKS)])
def test_routed_experts(name, inputs, device):
    width, inner = WIDTH[device], WIDTH[device] // 2

    def experts(*shape, gate=None):
        weight = FORMATS[name][1](randn(8, *shape, device=device) / 16)
        return ft.pack(weight, input_dtype=E4M3 if inputs else torch.bfloat16, gate=gate)

    layer = ft.Router(3), experts(2 * inner, width, gate="halves"), experts(width, inner)
    check(lambda *rows: [ft.routed_expert_layer(*rows, *layer, quantize=inputs)], tokens(device), tokens(device, 8))


@pytest.mark.parametrize("columns", [24, 1000, 40000])
def test_sums_along_rows(columns, device):
    x = randn(65, columns, device=device, dtype=torch.float32)
    (y,) = check(lambda x: [ft.rms_norm(x, None, eps=1e-5)], x, counts=(1, 3))
    assert_close(y, torch.nn.functional.rms_norm(x.double(), [columns], eps=1e-5))


@pytest.mark.parametrize(
    "kernel, query, cache, dtype, options",
    [
        ("", (1, 32, 128), (8, 128), torch.bfloat16, {}),
        ("", (1, 16, 128), (2, 128), E4M3, {"window": 3000}),
        ("attention queries=64", (4, 16, 64), (1, 64), torch.bfloat16, {}),
        ("", (1, 128, 576), (1, 576), torch.bfloat16, {"value_size": 512}),
    ],
)
def test_attention(kernel, query, cache, dtype, options, gpu):
    requests, page_size, width = 70, 64, 80
    keys = randn(2 * width, page_size, *cache, device=gpu).to(dtype)
    values = None if "value_size" in options else randn(*keys.shape, device=gpu).to(dtype)
    lengths = torch.randint(width * page_size, (requests,), dtype=torch.int32)
    lengths[:4] = torch.tensor([0, 5, 700, width * page_size])
    table = torch.randint(len(keys), (requests, width), dtype=torch.int32, device=gpu)

    def run(query, lengths, table):
        table = table[:, : lengths.max().item() // page_size + 1].contiguous()
        given = {"lengths": lengths, "page_table": table, "out_dtype": torch.float32, **options}
        return ft.decode_attention(query, keys, values, return_lse=True, **given)

    tensors = randn(requests, *query, device=gpu), lengths.to(gpu), table
    with fusemm.options(kernel=kernel):
        y, _ = check(run, *tensors, counts=(1, 1, 2, 33))
    with fusemm.options(batch_invariant=False):
        assert_close(y, run(*tensors)[0], 6e-3)


def test_attention_after_padding(gpu):
    query, keys, values = randn(1, 8, 128, device=gpu), *randn(2, 1, 1500, 2, 128, device=gpu)
    padded = (torch.cat([torch.full_like(each[:, :37], torch.nan), each], 1) for each in (keys, values))
    starts = torch.tensor([37], dtype=torch.int32, device=gpu)
    assert_same_bits(ft.decode_attention(query, *padded, starts=starts), ft.decode_attention(query, keys, values))


def test_a_scale_that_tokens_share_is_refused():
    x, shared = randn(4, 128), ft.Quantization()
    weight = ft.quantize_tensor(randn(2, 256, 128), shared)
    indices, weights = torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1)
    for call in (
        lambda: ft.linear(x, randn(64, 128), quantize=shared),
        lambda: ft.project_argmax(x, ft.Projection(ft.quantize_tensor(randn(64, 128)), None, shared)),
        lambda: ft.expert_layer(x, indices, weights, weight, ft.quantize_tensor(randn(2, 128, 128)), quantize=shared),
    ):
        with pytest.raises(ValueError, match="several tokens share, which is not batch invariant"):
            call()
