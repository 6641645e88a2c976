// Weights of 8 bits, FP4 and tables, packed and not.

#include <cmath>

#include "fusemm/program.h"
#include "fusemm/quantized.h"
#include "host/scalar.h"
#include "ir/dtype.h"
#include "support/parallel.h"
#include "support/text.h"
#include "tests/gemm/sweep.h"

namespace fusemm::gemm_test {
namespace {

using enum DType;

constexpr CodeTable kTable{-1,        -0.6875F, -0.53125F, -0.390625F, -0.28125F, -0.1875F, -0.09375F, 0,
                           0.078125F, 0.15625F, 0.25F,     0.34375F,   0.4375F,   0.5625F,  0.71875F,  1};

Layer layer(std::string name, DType a, DType b, const Groups& groups) {
  return {.name = std::move(name), .a = a, .b = b, .groups = groups};
}

Layer mxfp4(DType a) { return layer("MXFP4", a, E2M1, {.size = 32, .scale = E8M0}); }
Layer nvfp4(DType a) { return layer("NVFP4", a, E2M1, {.size = 16, .scale = E4M3}); }

std::vector<Layer> formats(DType a) {
  return {mxfp4(a),
          nvfp4(a),
          layer("FP4 with zero points", a, E2M1, {.size = 64, .zero = a, .offset = true}),
          layer("table", a, U4, {.size = 64, .scale = F32, .table = kTable}),
          layer("table of bytes", a, U8, {.size = 32, .table = kTable}),
          layer("channels", a, E4M3, {.size = 0, .scale = F32}),
          layer("MXFP8", a, E5M2, {.size = 32, .scale = E8M0}),
          {.name = "blocks", .a = a, .b = E4M3, .b_blocks = Blocks{.rows = 128}},
          layer("groups", a, S8, {}),
          layer("zero points", a, U8, {.size = 64, .zero = U8}),
          layer("a constant zero point", a, U8, {.size = 0, .constant_zero = 128}),
          layer("zero points of another sign", a, S8, {.size = 32, .zero = U8})};
}

Layer unpacked(Layer layer) {
  layer.name += ", unpacked";
  layer.constant = false;
  return layer;
}

/// K ends inside a stage and inside a group, and the rows of most scales are not aligned.
Sweep of_formats(DType a, bool are_packed) {
  constexpr auto kTokens = std::to_array<int64_t>({3, 141, 29, 300, 13});
  Sweep sweep;
  for (std::size_t i = are_packed ? 0 : 1; const Layer& each : formats(a)) {
    const Layer sized = each.sized(kTokens.at(i % kTokens.size()), 200, i % 2 == 0 ? 2880 : 1056);
    sweep.add(are_packed ? sized : unpacked(sized));
    ++i;
  }
  return sweep;
}

Sweep unpacked_nibbles() {
  Sweep sweep;
  sweep.add_all(unpacked(layer("groups of 128", BF16, S4, {}).sized(13, 200, 2048)));
  sweep.add(unpacked(layer("zero points", F16, U4, {.size = 32, .zero = U4}).sized(141, 75, 1056)));
  sweep.add(unpacked(layer("offsets", BF16, U4, {.size = 256, .offset = true}).sized(300, 4400, 288)));
  sweep.add(unpacked(layer("FP8 tokens", E4M3, S4, {.size = 64, .zero = S4}).sized(29, 200, 2048)));
  Layer nf4 = unpacked(layer("high nibbles first", BF16, U4, {.size = 64, .scale = F32, .table = kTable}));
  nf4.high_nibble_first = true;
  for (const int64_t tokens : {13, 67}) sweep.add(nf4.sized(tokens, 200, 1088));
  for (const Layer& fp4 : {nvfp4(BF16), nvfp4(F16), layer("zero points", F16, U4, {.size = 16, .zero = U4})})
    sweep.add(unpacked(fp4).sized(5, 200, 2880));
  return sweep;
}

Sweep batches_and_epilogues() {
  Sweep sweep;
  for (const bool is_packed : {true, false}) {
    const auto add = [&](const Layer& each) { sweep.add(is_packed ? each : unpacked(each)); };
    // A stage that reaches past K must not take in the next batch's NaN, nor a row's scales the next row's.
    Layer batches = layer("NaN in the next batch", BF16, E4M3, {.size = 32, .scale = E8M0}).sized(67, 136, 1056);
    batches.a_batch = batches.b_batch = 3;
    batches.plant = [](std::vector<Tensor>& inputs) {
      inputs[1].set(136 * 1056, NAN);
      inputs[2].set(5 * 33, NAN);
    };
    add(batches);
    Layer gated = mxfp4(BF16).sized(200, 136, 2880).with(heavy);
    gated.gating = Gating::Interleaved;
    add(gated);
    Layer two = layer("gated", F16, S8, {}).sized(13, 256, 1056).with(requantized);
    two.gating = Gating::TwoWeights;
    add(two);
    Layer tables = layer("a table for each", F16, U4, {.size = 64, .zero = F16, .table = kTable}).sized(29, 136, 1056);
    tables.gating = Gating::TwoWeights;
    add(tables);
    add(nvfp4(BF16).sized(300, 4400, 160).with(scaled));
  }
  return sweep;
}

class TunedFormats : public ForTarget {};
FOR_SOME_TARGETS(TunedFormats);

class GpuTunedFormats : public OnTarget {};
ON_EVERY_TARGET(GpuTunedFormats);

TEST_P(TunedFormats, EachCaseIsOneStepOfItsKernel) {
  for (const Sweep& sweep :
       {of_formats(BF16, true), of_formats(F16, false), unpacked_nibbles(), batches_and_epilogues()})
    sweep.expect_one_step_of_each_kernel();
}

TEST_P(GpuTunedFormats, Packed) {
  for (const DType a : {BF16, F16}) of_formats(a, true).expect_matches_reference();
}

TEST_P(GpuTunedFormats, Unpacked) {
  for (const DType a : {BF16, F16}) of_formats(a, false).expect_matches_reference();
  unpacked_nibbles().expect_matches_reference();
}

TEST_P(GpuTunedFormats, BatchesAndEpilogues) { batches_and_epilogues().expect_matches_reference(); }

TEST_P(GpuTunedFormats, AZeroPointInF32IsNotRoundedTo16Bits) {
  constexpr int64_t kSize = 64;
  const auto filled = [](const TensorType& type, double value) {
    return Tensor(type, std::vector(type.elements(), value));
  };
  const std::vector inputs{filled({BF16, {kSize, kSize}}, 1), filled({U8, {kSize, kSize}}, 131),
                           filled({F32, {kSize, 1}}, 1), filled({F32, {kSize, 1}}, 130.25)};
  Graph graph;
  std::vector<Value> in;
  for (const Tensor& input : inputs) in.push_back(graph.parameter(input.type()));
  graph.output(linear(in[0], {.codes = in[1], .scale = in[2], .zero = in[3]}));
  EXPECT_EQ(compile(graph, {.kernel = target().is_hopper() ? "streamed" : "mma"}).run(inputs)[0],
            filled({BF16, {kSize, kSize}}, 0.75 * kSize));
}

/// A row for each pair of a code and a scale. Tokens that are rows of the identity matrix then give back the weights.
struct EveryCode {
  DType half, codes, scale;
  int64_t group;
  std::optional<CodeTable> table;

  static constexpr int64_t kK = 64;

  static std::vector<double> values_of(DType dtype) {
    std::vector<double> values;
    if (bits_of(dtype) > 8) {  // Powers of two, so that no product needs rounding.
      for (int exponent = -133; exponent < 128; ++exponent) values.push_back(std::ldexp(1.0, exponent));
      return values;
    }
    for (int bits = 0; bits < 1 << bits_of(dtype); ++bits) {
      const auto byte = static_cast<std::byte>(bits);
      values.push_back(host::to_double(host::read_element(&byte, dtype, 0)));
    }
    return values;
  }

  /// Whether fusion has no rounding to choose, and the format's other weights under this scale are finite too.
  bool is_exact(double weight, double factor) const {
    const double largest = table ? table->back() : ir::largest(codes);
    // Infinity times a scale that is 0 in the tokens' type may be NaN.
    if (std::isinf(weight) && host::to_double(host::convert(factor, half)) == 0) return false;
    return host::to_double(host::convert(weight, half)) == weight && largest * std::abs(factor) <= ir::largest(half);
  }

  void expect_exact(int64_t m, const char* kernel, bool is_packed) const {
    const std::vector<double> all_codes = values_of(codes), all_scales = values_of(scale);
    const int64_t n = std::ssize(all_codes) * std::ssize(all_scales);
    std::vector inputs{Tensor({half, {m, kK}}), Tensor({codes, {n, kK}}), Tensor({scale, {n, kK / group}})};
    const auto column_of = [&](int64_t token) { return token * 5 % kK; };
    for (int64_t token = 0; token < m; ++token) inputs[0].set(token * kK + column_of(token), 1);
    // Each row has its code in one column, and another that is finite in the rest.
    const auto code_at = [&](int64_t row, int64_t k) {
      return all_codes[k == column_of(row % m) ? row % all_codes.size() : (row + k) % 8];
    };
    for (int64_t i = 0; i < n * kK; ++i) inputs[1].set(i, code_at(i / kK, i % kK));
    for (int64_t i = 0; i < n * kK / group; ++i) inputs[2].set(i, all_scales[i / (kK / group) / all_codes.size()]);

    Graph graph;
    const Value x = graph.parameter(inputs[0].type());
    const QuantizedWeights weights{
        .codes = graph.parameter(inputs[1].type()), .scale = graph.parameter(inputs[2].type()), .table = table};
    graph.output(linear(x, weights, {.result_type = F32}));
    const Options options{.constants = is_packed ? std::vector{1, 2} : std::vector<int>(), .kernel = kernel};
    const Tensor got = compile(graph, options).run(inputs)[0];

    int64_t checked = 0;
    for (int64_t row = 0; row < n; ++row) {
      const double code = code_at(row, column_of(row % m)), factor = all_scales[row / all_codes.size()];
      const double weight = (table ? (*table)[std::min<std::size_t>(code, 15)] : code) * factor;
      const double found = got.at(row % m * n + row);
      const bool is_right = std::isnan(weight) ? std::isnan(found) : found == weight;
      if (!std::isnan(weight) && !is_exact(weight, factor)) continue;
      ++checked;
      ASSERT_TRUE(is_right) << format("{} {} times {} {} gives {} in {} on {} for {} tokens, {}", name_of(codes), code,
                                      name_of(scale), factor, found, name_of(half), kernel, m,
                                      is_packed ? "packed" : "unpacked");
    }
    EXPECT_GT(checked, half == BF16 ? n * 3 / 4 : n / 20) << name_of(codes);
  }
};

TEST_P(GpuTunedFormats, EveryCodeDecodesExactlyUnderEveryScale) {
  CodeTable tiny = kTable;  // Below f16's range, until the scales bring it back.
  for (float& number : tiny) number *= 0x1p-30F;
  std::vector<EveryCode> all;
  for (const DType half : {BF16, F16}) {
    all.insert(all.end(), {{half, E2M1, E8M0, 32},
                           {half, E2M1, E4M3, 16},
                           {half, U4, F32, 32, kTable},
                           {half, U8, F32, 64, tiny},
                           {half, E4M3, E8M0, 32},
                           {half, E5M2, F32, 32},
                           {half, S8, F32, 32},
                           {half, S4, BF16, 64},
                           {half, U8, E8M0, 32}});
  }
  parallel_for(4 * std::ssize(all), 1, [&](int64_t i, int64_t) {
    const char* kernel = !target().is_hopper() ? "mma" : i % 2 == 0 ? "streamed" : "tiled";
    all[i / 4].expect_exact(i % 2 == 0 ? 13 : 64, kernel, /*is_packed=*/i % 4 < 2);
  });
}

}  // namespace
}  // namespace fusemm::gemm_test
