import fusemm.torch as ft
import torch
from layers import E4M3, assert_close, exact, randn


def attend(query, keys, values, lengths, scale, window=None):
    """For [B, T, H, D] and [B, S, Hkv, D]."""
    keys, values = (cache.repeat_interleave(query.shape[2] // cache.shape[2], 2) for cache in (keys, values))
    ends = lengths[:, None] - torch.arange(query.shape[1], device=query.device).flip(0)
    ago = ends[:, :, None, None] - torch.arange(keys.shape[1], device=query.device)
    scores = torch.einsum("bthd,bshd->bths", query, keys) * scale
    scores = scores.masked_fill((ago <= 0) | (ago > (window or keys.shape[1])), -torch.inf)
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
