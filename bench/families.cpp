#include "bench/families.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace fusemm::bench {
namespace {

using enum DType;
using Values = std::span<const Value>;

constexpr double kFp8Deviation = 100;
constexpr double kInt4Deviation = 4.6;
constexpr double kLargestE4M3 = 448;
constexpr int64_t kGroup = 128;

// Inputs. The scales give results a deviation near 1.

double deviation_of(DType dtype) { return dtype == E4M3 ? kFp8Deviation : 1; }

Input activations(DType dtype, const Size& size) {
  return {.name = "x", .type = {dtype, {size.m, size.k}}, .rows = Rows::Tokens, .deviation = deviation_of(dtype)};
}

Input weights(DType dtype, const Size& size) {
  return {"w", {dtype, {size.n, size.k}}, Rows::Channels, 0, deviation_of(dtype), true};
}

Input scalar(const char* name, double value) { return {name, {F32, {}}, Rows::None, value, 0}; }

Input scales(const char* name, const TensorType& type, Rows rows, double mean) {
  return {name, type, rows, mean, mean / 5};
}

Input token_scales(const Size& size) { return scales("sx", {F32, {size.m, 1}}, Rows::Tokens, 1 / kFp8Deviation); }

double fp8_weight_scale(const Size& size) { return 1 / (kFp8Deviation * std::sqrt(size.k)); }

Input group_scales(DType dtype, const Size& size) {
  const TensorType type{dtype, {size.n, ceil_div(size.k, kGroup)}};
  Input input = scales("sw", type, Rows::Channels, 1 / (kInt4Deviation * std::sqrt(size.k)));
  input.constant = true;
  return input;
}

std::vector<Input> bf16_inputs(const Size& size) { return {activations(BF16, size), weights(BF16, size)}; }

std::vector<Input> fp8_tensor_inputs(const Size& size) {
  return {activations(E4M3, size), weights(E4M3, size), scalar("sx", 1 / kFp8Deviation),
          scalar("sw", fp8_weight_scale(size))};
}

std::vector<Input> fp8_row_inputs(const Size& size) {
  return {activations(E4M3, size), weights(E4M3, size), token_scales(size),
          scales("sw", {F32, {size.n}}, Rows::Channels, fp8_weight_scale(size))};
}

std::vector<Input> requantize_inputs(const Size& size) {
  std::vector<Input> inputs = fp8_tensor_inputs(size);
  inputs.push_back({.name = "bias", .type = {BF16, {size.n}}, .rows = Rows::Channels, .deviation = 0.25});
  inputs.push_back(scalar("so", kLargestE4M3 / 8));  // Clamps at eight deviations.
  return inputs;
}

template <DType kHalf>
std::vector<Input> w4a16_inputs(const Size& size) {
  return {activations(kHalf, size), weights(S4, size), group_scales(kHalf, size)};
}

std::vector<Input> w4a16_zero_inputs(const Size& size) {
  const Input scale = group_scales(BF16, size);
  return {activations(BF16, size),
          weights(U4, size),
          scale,
          {.name = "zero", .type = {U4, scale.type.shape}, .rows = Rows::Channels, .constant = true}};
}

std::vector<Input> w4a8_inputs(const Size& size) {
  return {activations(E4M3, size), weights(S4, size), group_scales(BF16, size), token_scales(size)};
}

// Graphs.

DType rounded(DType dtype, Purpose purpose) { return purpose == Purpose::Timing ? dtype : F32; }

Value product(const Value& x, const Value& w, DType result, Precision precision = Precision::Precise) {
  return dot_general(x, w,
                     {.lhs_contracting = {1}, .rhs_contracting = {1}, .result_type = result, .precision = precision});
}

/// Repeats each column of [n, groups] over its group. The last group may be partial.
Value per_weight(const Value& per_group, DType dtype, const Value& w) {
  const int64_t n = per_group.shape()[0], groups = per_group.shape()[1];
  const Value repeated = reshape(broadcast_in_dim(convert(per_group, dtype), {n, groups, kGroup}, {0, 1}), {n, -1});
  return repeated.shape() == w.shape() ? repeated : slice(repeated, {0, 0}, w.shape());
}

std::vector<Value> plain(Values in, Purpose purpose) { return {product(in[0], in[1], rounded(BF16, purpose))}; }

template <Precision kPrecision>
std::vector<Value> scaled(Values in, Purpose purpose) {
  return {convert(product(in[0], in[1], F32, kPrecision) * in[2] * in[3], rounded(BF16, purpose))};
}

std::vector<Value> relu_requantize(Values in, Purpose purpose) {
  const Value y = maximum(product(in[0], in[1], F32, Precision::Fast) * in[2] * in[3] + convert(in[4], F32), 0);
  return {convert(clamp(y * in[5], -kLargestE4M3, kLargestE4M3), rounded(E4M3, purpose)), reduce_max(abs(y), {0, 1})};
}

/// With zero points if there is a fourth input.
std::vector<Value> w4a16(Values in, Purpose purpose) {
  const DType dtype = rounded(in[0].dtype(), purpose);
  Value w = convert(in[1], dtype);
  if (in.size() > 3) w = w - per_weight(in[3], dtype, w);
  return {product(convert(in[0], dtype), w * per_weight(in[2], dtype, w), dtype)};
}

std::vector<Value> w4a8(Values in, Purpose purpose) {
  const Value w = convert(in[1], F32) * per_weight(in[2], F32, in[1]);
  return {convert(product(convert(in[0], F32) * in[3], w, F32), rounded(BF16, purpose))};
}

constexpr std::array kFamilies{
    Family{"bf16", bf16_inputs, plain},
    Family{"fp8_tensor", fp8_tensor_inputs, scaled<Precision::Precise>},
    Family{"fp8_tensor_fast", fp8_tensor_inputs, scaled<Precision::Fast>},
    Family{"fp8_row", fp8_row_inputs, scaled<Precision::Precise>},
    Family{"fp8_relu_requant", requantize_inputs, relu_requantize, 7e-2},
    Family{"w4a16", w4a16_inputs<BF16>, w4a16},
    Family{"w4a16_f16", w4a16_inputs<F16>, w4a16},
    Family{"w4a16_zero", w4a16_zero_inputs, w4a16},
    Family{"w4a8", w4a8_inputs, w4a8},
};

}  // namespace

Graph Family::graph(const Size& size, Purpose purpose) const {
  Graph graph;
  std::vector<Value> parameters;
  for (const Input& input : inputs(size)) parameters.push_back(graph.parameter(input.type).named(input.name));
  for (const Value& output : outputs(parameters, purpose)) graph.output(output);
  return graph;
}

std::vector<int> Family::constants() const {
  const std::vector<Input> all = inputs({});
  std::vector<int> positions;
  for (int i = 0; i < std::ssize(all); ++i) {
    if (all[i].constant) positions.push_back(i);
  }
  return positions;
}

std::span<const Family> families() { return kFamilies; }

const Family* family_named(std::string_view name) {
  const auto* found = std::ranges::find(kFamilies, name, &Family::name);
  return found == kFamilies.end() ? nullptr : found;
}

}  // namespace fusemm::bench
