import fusemm.torch as ft
import pytest
import torch
from fusemm.torch._runtime import recording
from layers import E4M3, assert_close, exact, randn


def attend(query, keys, values, lengths, scale, window=None, starts=None):
    """For [B, T, H, D] and [B, S, Hkv, D]."""
    keys, values = (cache.repeat_interleave(query.shape[2] // cache.shape[2], 2) for cache in (keys, values))
    ends = lengths[:, None] - torch.arange(query.shape[1], device=query.device).flip(0)
    ago = ends[:, :, None, None] - torch.arange(keys.shape[1], device=query.device)
    scores = torch.einsum("bthd,bshd->bths", query, keys) * scale
    scores = scores.masked_fill((ago <= 0) | (ago > (window or keys.shape[1])), -torch.inf)
    if starts is not None:
        scores = scores.masked_fill(
            torch.arange(keys.shape[1], device=query.device) < starts.view(-1, 1, 1, 1), -torch.inf
        )
    return torch.einsum("bths,bshd->bthd", scores.softmax(-1), values), scores.logsumexp(-1)


def test_a_static_cache_with_lengths(device):
    query = randn(3, 4, 64, device=device)
    keys, values = (randn(3, 2, 48, 64, device=device) for _ in range(2))
    lengths = torch.tensor([48, 1, 20], device=device)
    want, _ = attend(exact(query)[:, None], exact(keys).transpose(1, 2), exact(values).transpose(1, 2), lengths, 1 / 8)
    assert_close(ft.decode_attention(query, keys, values, lengths=lengths, layout="HND"), want[:, 0])


def test_a_paged_fp8_cache_with_several_tokens(device):
    query = randn(2, 3, 4, 128, device=device)
    keys, values = (randn(5, 16, 2, 128, device=device, dtype=E4M3) for _ in range(2))
    pages = torch.tensor([[4, 0], [1, 3]], dtype=torch.int32, device=device)
    lengths = torch.tensor([30, 9], dtype=torch.int32, device=device)
    half = torch.tensor(0.5, device=device)
    got, lse = ft.decode_attention(
        query, keys, values, lengths=lengths, page_table=pages, value_scale=half, scale=0.1, window=12, return_lse=True
    )
    gathered = (exact(cache)[pages].flatten(1, 2) for cache in (keys, values))
    want, want_lse = attend(exact(query), *gathered, lengths, 0.1, window=12)
    assert_close(got, want / 2)
    assert_close(lse, want_lse)


def test_left_padding_sinks_and_narrower_values(device, fresh_dynamo):
    query, sinks = randn(2, 2, 4, 48, device=device), randn(4, device=device)
    keys, values = (randn(2, 24, 2, size, device=device) for size in (48, 32))
    lengths, starts = torch.tensor([[24, 9], [5, 0]], dtype=torch.int32, device=device)
    want, lse = attend(exact(query), exact(keys), exact(values), lengths, 0.1, starts=starts)
    keys[0, :5] = values[0, :5] = torch.nan
    for run in ft.decode_attention, torch.compile(ft.decode_attention, fullgraph=True, backend="aot_eager"):
        got = run(query, keys, values, lengths=lengths, starts=starts, sinks=sinks, scale=0.1)
        assert_close(got, want * (lse - exact(sinks)).sigmoid()[..., None])


def test_a_packed_query_on_a_ring(device):
    query = randn(5, 2, 64, device=device)
    keys, values = (randn(2, 21, 1, 64, device=device) for _ in range(2))
    lengths, edges = torch.tensor([21, 7], device=device), torch.tensor([0, 3, 4], device=device)
    rings = [torch.stack((torch.cat((cache[0, 16:], cache[0, 5:16])), cache[1, :16])) for cache in (keys, values)]
    got = ft.decode_attention(query, *rings, lengths=lengths, query_starts=edges, max_tokens=3, ring=True, window=8)
    for request, rows in enumerate([slice(0, 3), slice(3, 4)]):
        own = (exact(part)[None] for part in (query[rows], keys[request], values[request]))
        assert_close(got[rows], attend(*own, lengths[request, None], 1 / 8, window=8)[0][0])
    assert not got[4].any()


@pytest.mark.parametrize("way", ["value_size", "view", "view of another tensor"])
def test_values_within_the_keys_are_read_with_them(way, device):
    query, lengths = randn(2, 1, 16, 576, device=device), torch.tensor([20, 7], device=device)
    keys, other = (randn(2, 20, 1, 576, device=device) for _ in range(2))
    values = (other if "another" in way else keys)[..., :512]
    given = {"value_size": 512} if way == "value_size" else {"values": values}
    with recording() as records:
        got = ft.decode_attention(query, keys, lengths=lengths, scale=0.05, **given)
    assert_close(got, attend(exact(query), exact(keys), exact(values), lengths, 0.05)[0])
    assert len(records[0].trace().inputs) == (4 if "another" in way else 3)
