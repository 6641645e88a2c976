import copy
import dataclasses
import itertools
import pickle

import fusemm.torch as ft
import pytest
import torch
from fusemm import _core
from fusemm.torch import _runtime
from fusemm.torch._tensors.packed import matmul_of, parse
from layers import BLOCKS, FORMATS, assert_close, assert_same_bits, dtype_of, exact, operands, randn


@pytest.mark.parametrize("shape, gate", [((256, 256), None), ((256, 256), "halves"), ((2, 256, 128), "interleaved")])
@pytest.mark.parametrize("name", FORMATS)
def test_unpack_gives_back_every_bit(name, shape, gate, device):
    x, weight = operands(name, (1, shape[-1]), shape, device)
    packed = ft.pack(weight, input_dtype=dtype_of(x), gate=gate)
    assert (packed.shape, packed.gate, packed.device) == (shape, gate, weight.device)
    assert_same_bits(ft.PackedWeight(packed.data.clone(), packed.format).unpack(), weight)


def test_what_is_saved_loads_with_pytorchs_defaults(tmp_path):
    weight = ft.quantize_int4(randn(8, 128), symmetric=False)
    torch.save(ft.pack(weight).unpack(), tmp_path / "weight.pt")
    assert_same_bits(torch.load(tmp_path / "weight.pt"), weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda weight: pickle.loads(pickle.dumps(weight))])
def test_a_copy_is_whole_before_a_kernel_can_read_it(duplicate, device):
    x, weight = operands("int4", (3, 128), (64, 128), device)
    packed = ft.pack(weight)
    if device == "cuda":
        torch.cuda._sleep(50_000_000)
    second = duplicate(packed)
    assert device == "cpu" or torch.cuda.current_stream().query()
    assert second.data.data_ptr() != packed.data.data_ptr()
    assert_same_bits(ft.linear(x, second), ft.linear(x, packed))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", ["bf16", "fp8-weight-only", "int4", "f32"])
def test_on_a_gpu_the_packing_does_not_depend_on_tf32(name, target):
    weight = randn(256, 256, dtype=torch.float32) if name == "f32" else operands(name, (1, 256), (256, 256))[1]
    packed = ft.pack(weight, input_dtype=torch.float32)
    with _runtime.recording() as records:
        for precision in "fast", "highest":
            ft.linear(randn(5, 256, dtype=torch.float32), packed, precision=precision)
    traces = [matmul_of(parse(packed.format), torch.device("cpu")), *(each.trace() for each in records)]
    assert len({_core.packing_of(trace.graph, trace.options(device="auto", target=target)) for trace in traces}) == 1


def test_odd_sizes_and_strided_parts(device):
    weight = ft.quantize_int4(randn(7, 45, device=device), group_size=16, symmetric=False)
    weight = dataclasses.replace(weight, codes=weight.codes.T.contiguous().T, scale=weight.scale.T.contiguous().T)
    packed, x = ft.pack(weight), randn(3, 45, device=device)
    assert_same_bits(packed.unpack(), weight)
    assert_close(ft.linear(x, packed), exact(x) @ exact(weight).T)


def test_a_zero_point_of_16_is_kept(device):
    weight = ft.quantize_int4(randn(64, 128, device=device), symmetric=False)
    weight.zero[3] = 16
    packed, x = ft.pack(weight), randn(3, 128, device=device)
    assert_same_bits(packed.unpack(), weight)
    assert_close(ft.linear(x, packed), exact(x) @ exact(weight).T)


def test_4_bit_codes_take_half_a_byte(device):
    weight = ft.quantize_int4(randn(128, 256, device=device))
    assert ft.pack(weight).data.numel() == 128 * 256 // 2 + 128 * 2 * 2


def test_a_weight_moves_between_devices_only_by_packing_anew(gpu):
    x, weight = operands("int4", (3, 128), (64, 128))
    packed = ft.pack(weight)
    assert_same_bits(packed.to(gpu).to("cpu").unpack(), weight)
    with pytest.raises(ValueError, match="another layout"):
        ft.linear(x.to(gpu), ft.PackedWeight(packed.data.to(gpu), packed.format))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("gate", [None, "halves"])
@pytest.mark.parametrize("name", FORMATS)
def test_on_a_gpu_the_packing_depends_on_neither_tokens_nor_epilogue(name, gate, target):
    def packing_of(trace):
        return _core.packing_of(trace.graph, trace.options(device="auto", target=target))

    x, weight = operands(name, (1, 256), (512, 256))
    packed = ft.pack(weight, input_dtype=dtype_of(x), gate=gate)
    with _runtime.recording() as records:
        for m, (bias, quantize) in zip(
            [1, 7, 300, 40], itertools.product([None, randn(512)], [None, BLOCKS]), strict=True
        ):
            x = FORMATS[name][0](randn(m, 256))
            ft.linear(x, packed, bias, residual=randn(m, 256 if gate else 512) if m == 300 else None, quantize=quantize)
    traces = [record.trace() for record in records]
    plain = matmul_of(parse(packed.format), torch.device("cpu"))
    assert {packing_of(trace) for trace in traces if trace.has_matmul} == {packing_of(plain)}
