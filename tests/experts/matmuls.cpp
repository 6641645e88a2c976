#include "tests/experts/matmuls.h"

#include <algorithm>
#include <cmath>

#include "support/integers.h"
#include "support/text.h"
#include "tests/support/tensors.h"

namespace fusemm::experts_test {
namespace {

using enum DType;

constexpr int64_t kBlock = 128;

// Written apart from the library's own clamping.
std::vector<bool> used_rows(const MatmulSpec& matmul) {
  std::vector<bool> used;
  for (const double count : matmul.counts) {
    const std::size_t start = used.size();
    used.resize(start + static_cast<std::size_t>(std::clamp<double>(count, 0, matmul.m)), true);
    if (matmul.masked) used.resize(start + matmul.m, false);
  }
  if (!matmul.masked) used.resize(matmul.m, false);
  return used;
}

Value activations(Layer& layer, const MatmulSpec& matmul) {
  const std::vector<bool> used = used_rows(matmul);
  const auto shape_of = [&](int64_t columns) {
    return matmul.masked ? Shape{std::ssize(matmul.counts), matmul.m, columns} : Shape{matmul.m, columns};
  };
  const auto poisoned = [&](Tensor tensor) {
    for (int64_t i = 0; i < tensor.type().elements(); ++i) {
      if (!used[i / tensor.type().shape.back()]) tensor.set(i, NAN);
    }
    return layer.input(std::move(tensor));
  };
  const auto scales = [&](int64_t columns) { return poisoned(test::uniform({F32, shape_of(columns)}, 2, 0.5, 1.5)); };
  const bool is_fp8 =
      matmul.format == Format::Fp8Tensor || matmul.format == Format::Fp8Row || matmul.format == Format::Fp8Block;
  const Value x = poisoned(Tensor::random({is_fp8 ? E4M3 : BF16, shape_of(matmul.k)}, 1));
  switch (matmul.format) {
    case Format::Fp8Tensor: return dequantize(x, layer.input(test::tensor_of({F32, {}}, {0.75})));
    case Format::Fp8Row: return dequantize(x, scales(1));
    case Format::Fp8Block: return dequantize(x, scales(ceil_div(matmul.k, kBlock)), {.block = {1, kBlock}});
    default: return x;
  }
}

}  // namespace

std::string name_of(Format format) {
  return std::array{"bf16", "fp8 tensor", "fp8 row", "fp8 block", "int4", "mxfp4", "fp8 weights"}.at(
      static_cast<std::size_t>(format));
}

Value Layer::input(Tensor tensor, bool constant) {
  if (constant) made.options.constants.push_back(static_cast<int>(made.inputs.size()));
  return made.graph.parameter(made.inputs.emplace_back(std::move(tensor)).type());
}

Value Layer::weights(Format format, const Shape& shape) {
  const int64_t groups = shape[0], n = shape[1], blocks = ceil_div(shape[2], kBlock);
  const double size = 1 / std::sqrt(shape[2]);
  const auto data = [&](DType dtype, double deviation) {
    return input(Tensor::random({dtype, shape}, made.inputs.size(), deviation), true);
  };
  if (format == Format::Bf16) return data(BF16, size);
  const Value codes = data(format == Format::Int4 ? S4 : format == Format::Mxfp4 ? E2M1 : E4M3, 4);
  const auto scales = [&](const TensorType& type) {
    return input(test::uniform(type, made.inputs.size(), size / 8, size / 3), true);
  };
  switch (format) {
    case Format::Fp8Tensor: return dequantize(codes, scales({F32, {groups}}));
    case Format::Fp8Row: return dequantize(codes, scales({F32, {groups, n}}));
    case Format::Mxfp4:
      return dequantize(codes, scales({E8M0, {groups, n, ceil_div(shape[2], 32)}}), {.block = {1, 32}});
    case Format::Fp8Weights:
    case Format::Fp8Block:
      return dequantize(codes, scales({F32, {groups, ceil_div(n, kBlock), blocks}}), {.block = {kBlock, kBlock}});
    default: return dequantize(codes, scales({BF16, {groups, n, blocks}}), {.block = {1, kBlock}});
  }
}

test::Case case_of(const MatmulSpec& matmul, const Options& options) {
  const auto& [kind, masked, counts, m, n, k, epilogue] = matmul;
  const int64_t groups = std::ssize(counts);
  const bool is_gated = epilogue >= Epilogue::Gated;
  Layer layer{{.name = format("{} {} {} {}x{}x{} epilogue {} counts [{}]", options.kernel, name_of(kind),
                              masked ? "masked" : "contiguous", m, n, k, static_cast<int>(epilogue), join(counts)),
               .options = options,
               .most_steps = 1}};
  const Value sizes = layer.input(test::tensor_of({S32, {groups}}, counts));
  const Value x = activations(layer, matmul);
  const Value w = layer.weights(kind, {groups, is_gated ? 2 * n : n, k});
  DenseOptions dense{.result_type = is_gated ? F32 : BF16};
  if (epilogue == Epilogue::BiasRelu) {
    dense.bias = layer.input(Tensor::random({BF16, {groups, n}}, 3), true);
    dense.activation = Activation::Relu;
  }
  Value y = (masked ? masked_dense : grouped_dense)(x, w, sizes, dense);
  if (is_gated) y = glu(y, Activation::Silu);
  if (epilogue == Epilogue::GatedRequantized) {
    const QuantizedValue quantized = quantize_dynamic(y, E4M3, {.block = {1, kBlock}});
    layer.made.graph.output(quantized.codes);
    layer.made.graph.output(quantized.scale);
  } else {
    layer.made.graph.output(convert(y, BF16));
  }
  return layer.made;
}

std::vector<std::vector<double>> hostile_counts(int64_t m, bool masked) {
  const double most = static_cast<double>(m), share = masked ? most : std::floor(most / 5);
  return {{share, share, share, share, share}, {1, std::floor(most / 2) + 1, 0, 7, 2}, {0, 0, 3, 0, 0}, {0, 0, 0, 0, 0},
          {-1, 5, INT32_MIN, 1, -most},        {3, INT32_MAX, INT32_MAX, most + 1, 2}};
}

}  // namespace fusemm::experts_test
