import functools
import gc
import weakref

import fusemm
import numpy as np
import pytest
from fusemm import _core

jax = pytest.importorskip("jax")
import fusemm.jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from fusemm.jax import _ffi  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

BF16, E4M3 = jnp.bfloat16, jnp.float8_e4m3fn
N, K, GROUP = 128, 256, 128
TOLERANCE = {"float32": 0.01, "bfloat16": 0.02, "float8_e4m3fn": 0.04}  # The command line's.
random = np.random.default_rng(0)


@pytest.fixture(autouse=True, params=["cpu", "cuda"])
def platform(request):
    if request.param == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("needs a GPU")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def normal(*shape, dtype=BF16, deviation=1.0):
    return jnp.asarray((random.standard_normal(shape) * deviation).astype(dtype))


def int4_weights(n=N):
    scale = (random.uniform(0.5, 1.5, (n, K // GROUP)) / 70).astype(BF16)
    return {"codes": jnp.asarray(random.integers(-8, 8, (n, K)).astype(jnp.int4)), "scale": jnp.asarray(scale)}


def int4_layer(x, weights):
    return jax.nn.silu(x @ (weights["codes"].astype(BF16) * jnp.repeat(weights["scale"], GROUP, axis=1)).T)


def int4_reference(x, weights):
    x, codes, scale = (np.asarray(array).astype(np.float32) for array in (x, weights["codes"], weights["scale"]))
    y = x @ (codes * np.repeat(scale, GROUP, axis=1)).T
    return (y / (1 + np.exp(-y))).astype(BF16)


def assert_near(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        tolerance = TOLERANCE[ours.dtype.name]
        ours, theirs = (np.asarray(array).astype(np.float64) for array in (ours, theirs))
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)
        # A norm hides a few wrong elements. This bound is the command line's too.
        root_mean_square = np.linalg.norm(theirs) / max(theirs.size, 1) ** 0.5
        np.testing.assert_allclose(ours, theirs, rtol=6 * tolerance, atol=6 * tolerance * root_mean_square)


@pytest.fixture
def packs(monkeypatch):
    """Gets an item for each time that weights are packed."""
    calls, pack = [], _ffi.Loaded.pack

    def counted(loaded, constants):
        calls.extend([loaded] if loaded.packed_bytes else [])
        return pack(loaded, constants)

    monkeypatch.setattr(_ffi.Loaded, "pack", counted)
    return calls


@pytest.mark.parametrize("constants", [(), (1, 2)])
@pytest.mark.parametrize("by_table", [False, True])
def test_mxfp4_is_one_step(by_table, constants):
    table = jnp.asarray(np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32))

    def layer(x, pairs, exponents):
        if by_table:
            values = table[jnp.stack([pairs & 15, pairs >> 4], axis=-1)]
        else:
            values = jax.lax.bitcast_convert_type(pairs, jnp.float4_e2m1fn).astype(jnp.float32)
        scale = jax.lax.bitcast_convert_type(exponents, jnp.float8_e8m0fnu).astype(jnp.float32)
        return x @ (values.reshape(N, K) * jnp.repeat(scale, 32, axis=1)).astype(BF16).T

    sizes = (0, 256, (N, K // 2)), (120, 124, (N, K // 32))
    args = normal(5, K), *(jnp.asarray(random.integers(*size, dtype=np.uint8)) for size in sizes)
    ours = fusemm.jax.jit(layer, constants=constants)
    assert_near(ours(*args), layer(*args))
    (step,) = fusemm.explain(ours, *args, target="sm_90").steps
    assert "f4e2m1fn" in step["operands"] and not step["kernel"].startswith("portable")


def test_fp8_with_pytrees_and_keywords():
    def layer(x, w, *, scales):
        y = jax.nn.relu((x.astype(jnp.float32) * scales[0]) @ (w.astype(jnp.float32) * scales[1]))
        return {"codes": jnp.clip(y * 64, -448, 448).astype(E4M3), "rest": (None, jnp.abs(y).max())}

    x, w = normal(24, K, dtype=E4M3, deviation=50), normal(K, N, dtype=E4M3, deviation=50)
    ours = fusemm.jax.jit(layer, constants=1, strict=True)
    expected = jax.jit(layer)(x, w, scales=(0.02, 0.001))
    assert_near([ours(x, w, scales=(0.02, 0.001)) for _ in range(2)], [expected] * 2)


def test_constants_are_packed_once_for_all_token_counts(packs):
    ours, weights = fusemm.jax.jit(int4_layer, constants=1), int4_weights()
    for tokens in (16, 16, 3, 0):
        x = normal(tokens, K)
        assert_near(ours(x, weights), int4_reference(x, weights))
    assert len(packs) == 1
    x, weights = normal(16, K), int4_weights()
    assert_near(ours(x, weights), int4_reference(x, weights))
    assert len(packs) == 2

    codes = weakref.ref(weights.pop("codes"))
    gc.collect()
    assert codes() is None
    assert not ours._packings


def test_int4_crosses_in_both_directions():
    codes = int4_weights()["codes"][:3, :5]
    got = fusemm.jax.jit(lambda codes: (codes.astype(jnp.int8) + 8).astype(jnp.uint4))(codes)
    assert got.dtype == jnp.uint4
    np.testing.assert_array_equal(np.asarray(got).astype(int), np.asarray(codes).astype(int) + 8)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu", "int16", "uint16", "uint32"])
def test_conversions_and_arithmetic_give_xlas_bits(name):
    def function(x):
        y = x.astype(name)
        z = y[::-1]
        results = [y, y.astype(jnp.float32), y < z, y * z, jnp.maximum(y, z)]
        return results + ([y.astype(jnp.int32), y + z, y - z, y // (z | 1), y >> (z & 15), ~y] if "int" in name else [])

    magnitudes = np.outer(2.0 ** np.arange(-4, 34), [1, 1.25, 1.4, 1.5, 1.75]).ravel()
    x = jnp.asarray(np.concatenate([magnitudes, [0], -magnitudes[::3]]), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(np.asarray(x))
    for ours, theirs in zip(fusemm.jax.jit(function)(x), expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(*(np.asarray(array).astype(np.float64) for array in (ours, theirs)))


def test_mxfp4_weights():
    def layer(x, codes, scale):
        return x @ (codes.astype(BF16) * jnp.repeat(scale.astype(BF16), 32, axis=1)).T

    codes = normal(N, K, dtype=jnp.float4_e2m1fn, deviation=3)
    scale = jnp.asarray((2.0 ** random.integers(-9, -2, (N, K // 32))).astype(jnp.float8_e8m0fnu))
    x = normal(16, K)
    weight = np.asarray(codes).astype(np.float32) * np.repeat(np.asarray(scale).astype(np.float32), 32, axis=1)
    expected = (np.asarray(x).astype(np.float32) @ weight.T).astype(BF16)
    assert_near(fusemm.jax.jit(layer, constants=(1, 2))(x, codes, scale), expected)


def test_inside_jit(packs):
    ours, x, weights = fusemm.jax.jit(int4_layer, constants=1), normal(16, K), int4_weights()
    expected = int4_reference(x, weights)
    model = jax.jit(lambda x, weights: -ours(-x, weights))
    with pytest.warns(match="pack"):
        assert_near(-model(-x, weights), expected)
    assert_near(jax.jit(lambda x: ours(x, weights))(x), expected)

    packed = ours.pack(jax.ShapeDtypeStruct((1, K), BF16), weights)
    jax.block_until_ready(packed)
    weights["codes"].delete()
    assert_near(-model(-x, packed), expected)
    assert model(x[:0], packed).shape == (0, N)
    text = model.lower(x, packed).as_text()
    assert "fusemm_run" in text
    assert "fusemm_pack" not in text
    assert len(packs) == 2


def test_captured_values():
    x, weights = normal(16, K), int4_weights()
    ours = fusemm.jax.jit(lambda x: int4_layer(x, weights), strict=True)
    assert_near(ours(x), int4_reference(x, weights))
    assert fusemm.explain(ours, x).prepare
    traced = jax.jit(lambda x, weights: fusemm.jax.jit(lambda x: int4_layer(x, weights))(x))
    assert_near(traced(x, weights), int4_reference(x, weights))


def test_arrays_that_an_inner_jit_captures_are_packed():
    x, weights = normal(16, K), int4_weights()
    inner = jax.jit(lambda x: int4_layer(x, weights))
    for function in inner, jax.checkpoint(jax.jit(lambda x: inner(x))):
        assert_near(fusemm.jax.jit(function)(x), int4_reference(x, weights))
        (step,) = fusemm.explain(function, x, target="sm_90").steps
        assert step["kernel"].startswith("streamed")


def test_the_same_weights_in_another_tree_are_another_call(packs):
    def layer(x, weights):
        return x @ weights["plain"] if "plain" in weights else -(x @ weights["negated"])

    ours, x, w = fusemm.jax.jit(layer, constants=1), normal(4, K), normal(K, N)
    for weights in {"plain": w}, {"negated": w}:
        assert_near(ours(x, weights), layer(x, weights))
    assert len(packs) == 1


def test_token_counts_share_a_packing_only_if_they_capture_the_same(packs):
    def layer(x, w):
        return x @ w + np.full(N, 50 if len(x) > 1 else -50, BF16)

    ours, w = fusemm.jax.jit(layer, constants=1), normal(K, N)
    for tokens in 4, 1, 3:
        x = normal(tokens, K)
        assert_near(ours(x, w), layer(x, w))
    assert len(packs) == 2


def test_inside_shard_map(platform):
    mesh = Mesh(np.array(jax.devices(platform)[:2]), ("columns",))
    ours, x, weights = fusemm.jax.jit(int4_layer, constants=1), normal(16, K), int4_weights(2 * N)
    expected = int4_reference(x, weights)
    split = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("columns")))
    shards = jax.device_put(weights, NamedSharding(mesh, P("columns")))
    packed = jax.jit(split(ours.pack, out_specs=P("columns")))(x, shards)
    assert_near(jax.jit(split(ours, out_specs=P(None, "columns")))(x, packed), expected)
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(split(ours, out_specs=P()))(x, packed)

    with pytest.raises(fusemm.Error, match="psum"):
        split(fusemm.jax.jit(lambda x, weights: jax.lax.psum(int4_layer(x, weights), "columns")), out_specs=P())(
            x, shards
        )

    by_rows = jax.shard_map(lambda x: ours(x, weights), mesh=mesh, in_specs=P("columns"), out_specs=P("columns"))
    assert_near(jax.jit(by_rows)(x), expected)


def test_inside_scan_and_vmap():
    ours, x, layers = fusemm.jax.jit(int4_layer, constants=1), normal(2, 8, K), [int4_weights(K) for _ in range(3)]
    stack = jax.tree.map(lambda *parts: jnp.stack(parts), *(ours.pack(x[0], weights) for weights in layers))
    got = jax.jit(jax.vmap(lambda x: jax.lax.scan(lambda x, packed: (ours(x, packed), None), x, stack)[0]))(x)
    assert_near(got, functools.reduce(int4_reference, layers, x))


@pytest.mark.parametrize("overlap", [True, False], ids=["launched", "captured"])
def test_many_calls_with_workspace_and_counters_in_one_executable(overlap):
    def layer(x, w):
        y = jnp.tanh(x) @ w
        return y / jnp.abs(y).max()

    ours, w = fusemm.jax.jit(layer), normal(K, K, dtype=jnp.float32)
    chain = jax.jit(lambda x, w: functools.reduce(lambda x, _: ours(x, w), range(6), x))
    for _ in range(3):
        x = normal(40, K, dtype=jnp.float32)
        with fusemm.options(overlap=overlap):
            got = chain(x, w)
        np.testing.assert_array_equal(got, functools.reduce(lambda x, _: ours(x, w), range(6), x))
    assert_near(ours(x, w), layer(x, w))


def test_weights_that_were_just_chosen_are_read_whole():
    ours, x = fusemm.jax.jit(int4_layer, constants=1), normal(8, K)
    both = [int4_weights() for _ in range(2)]
    packed = [ours.pack(x, weights) for weights in both]

    @jax.jit
    def choose(is_second, first, second):
        selected = jax.tree.map(functools.partial(jnp.where, is_second), second, first)
        return ours(x, selected) * 2, ours(x, jax.lax.cond(is_second, lambda: second, lambda: first)) * 2

    for turn in range(20):
        for got in choose(turn % 2 == 1, *packed):
            np.testing.assert_array_equal(got, ours(x, packed[turn % 2]) * 2)


@pytest.mark.parametrize(("fill", "length", "size"), [(-1e9, 0, 1), (-1e4, 3, 50), (-1e9, 3, 2e4), (-3e38, 0, 1)])
def test_attention_with_a_finite_mask_equals_xlas(fill, length, size):
    def attend(q, k, v, lengths):
        scores = jnp.where(jnp.arange(16) < lengths[:, None, None], jnp.einsum("bhd,bshd->bhs", q, k) / 8, fill)
        return jnp.einsum("bhs,bshd->bhd", jax.nn.softmax(scores), v)

    q, k = jnp.full((2, 2, 64), -size, jnp.bfloat16), jnp.full((2, 16, 2, 64), size, jnp.bfloat16)
    arguments = q, k, normal(2, 16, 2, 64), jnp.array([length, 9])
    assert_near(fusemm.jax.jit(attend)(*arguments), jax.jit(attend)(*arguments))
    assert (fusemm.explain(attend, *arguments).steps[-1]["kind"] == "attention") == (fill < -1e30)


def with_sink(scores, sinks):
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return jax.nn.softmax(jnp.concatenate([scores, column], -1))[..., :-1]


def with_zero_sink(scores, _):
    return jax.nn.softmax(jnp.pad(scores, [(0, 0)] * 3 + [(1, 0)]))[..., 1:]


def with_share(scores, sinks):
    return jax.nn.softmax(scores) * jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks[:, None, None])


def in_ring(stored):
    """`stored` gives the position of each slot's key."""
    return lambda slot, n, at: (stored(slot, n) >= 0) & (stored(slot, n) <= at) & (at - stored(slot, n) < 20)


MASKS = {
    "ring by age": lambda slot, n, at: (at - slot) % 32 < jnp.minimum(20, at + 1),
    "ring by low bits": lambda slot, n, at: ((at - slot) & 31 < 20) & ((slot <= at) | (at >= 31)),
    "ring by remainder": in_ring(lambda slot, n: n - 1 - (n - 1 - slot) % 32),
    "ring by quotient": in_ring(lambda slot, n: slot + (n - 1 - slot) // 32 * 32),
    "ring by cursor": in_ring(lambda slot, n: n - n % 32 + jnp.where(slot < n % 32, slot, slot - 32)),
    "left padding": lambda slot, n, at: (slot <= at) & (slot >= np.array([3, 0, 17])[:, None, None, None]),
}
SOFTMAXES = [with_sink, with_share, with_zero_sink, lambda scores, _: jax.nn.softmax(scores), with_share, with_sink]


@pytest.mark.parametrize(("mask", "softmax"), list(zip(MASKS, SOFTMAXES, strict=True)))
def test_masks_and_sinks_stay_in_one_attention_step(mask, softmax):
    def attend(q, k, v, lengths, sinks, gate):
        n = lengths[:, None, None, None]
        visible = MASKS[mask](jnp.arange(32), n, n - 2 + jnp.arange(2)[:, None])
        scores = jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, 2), preferred_element_type=jnp.float32) / 8
        weights = softmax(jnp.where(visible, scores, -jnp.inf), sinks).astype(BF16)
        return jnp.einsum("bhts,bshd->bthd", weights, v.repeat(2, 2)) * jax.nn.sigmoid(gate)

    q, k, v, gate = normal(3, 2, 4, 64), normal(3, 32, 2, 64), normal(3, 32, 2, 48), normal(3, 2, 4, 48)
    arguments = q, k, v, jnp.array([7, 33, 1000]), normal(4) + 2, gate
    assert [step["kind"] for step in fusemm.explain(attend, *arguments).steps] == ["attention"]
    assert_near(fusemm.jax.jit(attend)(*arguments), jax.jit(attend)(*arguments))


def test_paged_latent_attention_is_one_step():
    def attend(q, pool, pages, lengths, scale):
        cache = jnp.take(pool, pages, axis=0, mode="clip").reshape(2, 32, 576).astype(BF16) * scale
        (q_nope, q_rope), (latent, k_rope) = jnp.split(q, [512], -1), jnp.split(cache, [512], -1)
        product = functools.partial(jnp.einsum, "bhd,bsd->bhs", preferred_element_type=jnp.float32)
        scores = (product(q_nope, latent) + product(q_rope, k_rope)) / 14
        weights = jax.nn.softmax(scores, where=jnp.arange(32) < lengths[:, None, None])
        return weights.astype(BF16) @ latent

    pages, lengths = jnp.array([[4, 1], [0, 2]]), jnp.array([19, 32])
    arguments = normal(2, 16, 576), normal(5, 16, 576, dtype=E4M3), pages, lengths, BF16(0.5)
    assert [step["kind"] for step in fusemm.explain(attend, *arguments).steps] == ["attention"]
    assert_near(fusemm.jax.jit(attend)(*arguments), jax.jit(attend)(*arguments))


def test_ragged_dot_is_a_grouped_matmul():
    x, w, counts = normal(12, K), normal(3, K, N, deviation=1 / 16), jnp.array([5, 0, 7])
    got = fusemm.jax.jit(jax.lax.ragged_dot, constants=1, strict=True)(x, w, counts)
    assert_near(got, jnp.concatenate([x[:5] @ w[0], x[5:] @ w[2]]))


@pytest.mark.parametrize("shape", [(5, K), (2, 3, K)])
def test_top_k_gives_ties_to_the_lower_index(shape):
    x, w = (jnp.asarray(random.integers(-1, 2, each), jnp.float32) for each in (shape, (K, 16)))

    def router(x, w):
        return jax.lax.top_k(x @ w, 6)

    jax.tree.map(np.testing.assert_array_equal, fusemm.jax.jit(router)(x, w), router(x, w))


def int4_experts(n, k):
    codes = jnp.asarray(random.integers(-8, 8, (4, n, k)).astype(jnp.int4))
    return fusemm.jax.Quantized(codes, jnp.asarray((random.uniform(0.5, 1.5, (4, n, k // GROUP)) / 70).astype(BF16)))


def fp8_experts(n, k):
    scale = jnp.asarray(random.uniform(0.5, 1.5, (4, n // GROUP, k // GROUP)) / 16, jnp.float32)
    return fusemm.jax.Quantized(normal(4, n, k, dtype=E4M3), scale, block=(GROUP, GROUP))


def experts_reference(x, indices, weights, experts, hidden_of):
    def chosen(weight):
        if isinstance(weight, fusemm.jax.Quantized):
            rows, columns = weight.block or (1, GROUP)
            weight = weight.codes.astype(jnp.float32) * weight.scale.repeat(rows, 1).repeat(columns, 2)
        return weight.astype(jnp.float32)[indices]

    hidden = hidden_of((x[:, None, None] * chosen(experts.gate_up)).sum(-1))
    return ((hidden[:, :, None] * chosen(experts.down)).sum(-1) * weights[..., None]).sum(1)


@pytest.mark.parametrize(("make", "quantize_to"), [(int4_experts, None), (fp8_experts, E4M3)])
def test_a_routed_layer_packs_its_experts_once_and_takes_three_steps(make, quantize_to):
    def rounded(rows):
        if quantize_to is None:
            return rows
        blocks = rows.reshape(-1, GROUP)
        scale = abs(blocks).max(-1, keepdims=True) / 448
        return ((blocks / scale).clip(-448, 448).astype(E4M3).astype(jnp.float32) * scale).reshape(rows.shape)

    layer = fusemm.jax.expert_layer(2, scoring="sigmoid", scale=2.5, quantize_to=quantize_to)
    experts, bias = fusemm.jax.Experts(make(2 * N, K), make(K, N)), normal(4, dtype=jnp.float32, deviation=0.3)
    x, logits = normal(6, K), normal(6, 4, dtype=jnp.float32)
    scores = jax.nn.sigmoid(logits)
    indices = jax.lax.top_k(scores + bias, 2)[1]
    weights = jnp.take_along_axis(scores, indices, 1)
    choices = indices, 2.5 * weights / weights.sum(-1, keepdims=True)
    tokens = rounded(x.astype(jnp.float32))
    y = experts_reference(tokens, *choices, experts, lambda y: rounded(jax.nn.silu(y[..., :N]) * y[..., N:]))
    assert_near(layer(x, logits, experts, bias=bias), y.astype(BF16))

    packed = layer.pack(x[:1], logits[:1], experts, bias=bias)
    got = jax.jit(lambda x, logits, packed: layer(x, logits, packed, bias=bias, residual=x))(x, logits, packed)
    assert_near(got, (y + x).astype(BF16))
    steps = fusemm.explain(layer, x, logits, packed, target="sm_90").steps
    assert [step["kind"] for step in steps] == ["route", "matmul", "matmul"]


def test_a_layer_without_a_router_takes_choices():
    layer = fusemm.jax.expert_layer(activation="relu2", gate=None)
    experts = fusemm.jax.Experts(normal(4, 32, 64, deviation=1 / 8), normal(4, 64, 32, deviation=1 / 8))
    x, indices, weights = normal(3, 64), jnp.array([[0, 3], [2, 2], [1, 0]]), normal(3, 2, dtype=jnp.float32)
    want = experts_reference(x, indices, weights, experts, lambda y: jax.nn.relu(y) ** 2)
    assert_near(layer(x, (indices, weights), experts), want.astype(BF16))
    assert layer(x[:0], (indices[:0], weights[:0]), experts).shape == (0, 64)

    with pytest.raises(TypeError, match=r"takes \(indices, weights\)"):
        layer(x, weights, experts)
    with pytest.raises(TypeError, match="must be an Experts, not tuple"):
        layer(x, (indices, weights), tuple(experts))
    with pytest.raises(ValueError, match=r"logits must be an array of shape \[T, 4\]"):
        fusemm.jax.expert_layer(1)(x, weights, experts)
    with pytest.raises(ValueError, match="scale is an option of the router"):
        fusemm.jax.expert_layer(scale=2.0)
    with pytest.raises(ValueError, match="scoring is 'tanh'"):
        fusemm.jax.expert_layer(2, scoring="tanh")


def test_errors_name_their_cause():
    x, weights = normal(16, K), int4_weights()
    with pytest.raises(fusemm.Error, match="sort"):
        fusemm.jax.jit(lambda x: jnp.sort(x @ x.T))(x)
    with pytest.raises(fusemm.Error, match="debug"):
        fusemm.jax.jit(jax.jit(lambda x: jax.debug.print("{}", x)))(x)
    with pytest.raises(fusemm.Error, match="strict"):
        fusemm.jax.jit(lambda x: jax.nn.softmax(x @ x.T), strict=True)(x)
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(fusemm.jax.jit(lambda x: (x @ x.T).max()))(x)
    with pytest.raises(TypeError, match="argument 2 is constant"):
        fusemm.jax.jit(int4_layer, constants=2)(x, weights)
    with pytest.raises(ValueError, match="precision"):
        fusemm.jax.jit(int4_layer, precision="low")
    with pytest.raises(TypeError, match="constants must be"):
        fusemm.jax.jit(int4_layer, constants=None)
    with pytest.raises(TypeError, match="strict must be"):
        fusemm.jax.jit(int4_layer, strict="no")
    with pytest.raises(TypeError, match="arguments must return a tuple"):
        fusemm.jax.jit(jnp.tanh).warm_up(lambda tokens: x[:tokens], 1, progress=False)

    ours = fusemm.jax.jit(int4_layer, constants=1)
    packed = ours.pack(x, weights)
    with pytest.raises(ValueError, match="another function"):
        fusemm.jax.jit(lambda x, weights: x[:, :2] @ weights["scale"].T, constants=1)(x, packed)
    with pytest.raises(ValueError, match="should hold"):
        ours(x, jax.tree.map(lambda data: data[:-1], packed))


def test_explain_needs_only_types():
    types = jax.ShapeDtypeStruct((16, K), BF16), jax.eval_shape(int4_weights)
    explanation = fusemm.explain(fusemm.jax.jit(int4_layer, constants=1), *types, target="sm_90")
    (step,) = explanation.steps
    assert step["kernel"].startswith("streamed")
    assert step["kernel"] in str(explanation)
    assert fusemm.explain(int4_layer, *types, target="sm_90").prepare == []


def test_explain_shows_what_strict_mode_refuses():
    ours = fusemm.jax.jit(lambda x: jax.nn.softmax(x @ x.T), strict=True)
    assert [step["kind"] for step in fusemm.explain(ours, normal(16, K)).steps] == ["matmul", "map"]


def test_no_token_count_compiles_after_warm_up():
    ours, weights = fusemm.jax.jit(int4_layer, constants=1), int4_weights(192)
    ours.warm_up(lambda tokens: (jax.ShapeDtypeStruct((tokens, K), BF16), weights), [1, 9, 40], progress=False)
    before = _core.compilation_count()
    for tokens in (1, 9, 40):
        x = normal(tokens, K)
        assert_near(ours(x, weights), int4_reference(x, weights))
    assert _core.compilation_count() == before


@pytest.mark.parametrize(("built_for", "message"), [(None, "without jaxlib"), ((1, 0), "version 1 of XLA's FFI")])
def test_a_build_that_does_not_fit_says_so(built_for, message, monkeypatch):
    monkeypatch.setattr(_core, "xla_version", built_for)
    with pytest.raises(ImportError, match=message):
        _ffi._check_version()


def test_a_scatter_updates_a_donated_cache_in_place_and_no_other():
    def append(weights, x, cache, slots):
        y = int4_layer(x, weights)
        return y, cache.at[slots].set(y, mode="drop")

    ours, weights = fusemm.jax.jit(append, constants=0), int4_weights()
    x, cache, slots = normal(3, K), normal(8, N), jnp.array([5, 8, 0])
    before = np.array(cache)
    y, updated = ours(weights, x, cache, slots)
    assert_near(y, int4_reference(x, weights))
    expected = before.copy()
    expected[[5, 0]] = np.asarray(y)[[0, 2]]
    assert np.array_equal(updated, expected) and np.array_equal(cache, before)

    cache = jnp.copy(cache)  # NumPy has seen the other, which keeps XLA from taking its memory.
    address = cache.unsafe_buffer_pointer()
    _, updated = jax.jit(ours, donate_argnums=2)(ours.pack(weights, x, cache, slots), x, cache, slots)
    assert updated.unsafe_buffer_pointer() == address and np.array_equal(updated, expected)
