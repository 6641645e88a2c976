#include "bench/routed.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fusemm/experts.h"
#include "host/scalar.h"
#include "support/parallel.h"

namespace fusemm::bench {
namespace {

enum Place : std::uint8_t { kTokens, kLogits, kGateUp, kGateUpScales, kDown, kDownScales, kGateUpBias, kDownBias };

constexpr int64_t kLogitSets = 16;
constexpr int64_t kTokenBlock = 128;
constexpr double kLimit = 7, kAlpha = 1.702;

using Vector = std::vector<double>;

Vector row_of(const Tensor& matrix, int64_t row) {
  Vector values(matrix.type().shape[1]);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = matrix.at(row * std::ssize(values) + i);
  return values;
}

Vector through_e4m3(Vector x) {
  for (auto first = x.begin(); first != x.end();) {
    const std::span block(first, std::min<int64_t>(kTokenBlock, x.end() - first));
    const double scale = std::abs(std::ranges::max(block, {}, [](double each) { return std::abs(each); })) / 448;
    for (double& each : block)
      each = scale == 0 ? 0 : host::to_double(host::convert(each / scale, DType::E4M3)) * scale;
    first += std::ssize(block);
  }
  return x;
}

/// One matmul of all the experts, each of which starts one row after the one before (sample.h).
class Projection {
 public:
  Projection(const RoutedForm& form, const Tensor& codes, const Tensor& scales, const Tensor* bias)
      : form_(form), scales_(scales), bias_(bias), codes_(codes.type().elements()) {
    for (int64_t i = 0; i < std::ssize(codes_); ++i) codes_[i] = static_cast<float>(codes.at(i));
  }

  Vector input(const Vector& x) const { return form_.quantizes ? through_e4m3(x) : x; }

  double at(int64_t expert, int64_t channel, const Vector& x) const {
    const auto [rows, group] = form_.block;
    const int64_t k = std::ssize(x), groups = scales_.type().shape[1];
    const float* const codes = &codes_[(expert + channel) * k];
    double sum = bias_ == nullptr ? 0 : bias_->at(expert * bias_->type().shape[1] + channel);
    for (int64_t first = 0; first < k; first += group) {
      sum += std::inner_product(codes + first, codes + std::min(first + group, k), &x[first], 0.0) *
             scales_.at((expert + channel / rows) * groups + first / group);
    }
    return sum;
  }

 private:
  const RoutedForm& form_;
  const Tensor& scales_;
  const Tensor* bias_;
  std::vector<float> codes_;
};

Vector hidden_of(const RoutedForm& form, const Size& size, const Projection& gate_up, int64_t expert, const Vector& x) {
  Vector hidden(size.k);
  for (int64_t i = 0; i < size.k; ++i) {
    double gate = gate_up.at(expert, form.is_gpt_oss ? 2 * i : i, x);
    double up = gate_up.at(expert, form.is_gpt_oss ? 2 * i + 1 : size.k + i, x);
    if (form.is_gpt_oss) {
      gate = std::min(gate, kLimit);
      up = std::clamp(up, -kLimit, kLimit) + 1;
    }
    hidden[i] = gate / (1 + std::exp(-gate * (form.is_gpt_oss ? kAlpha : 1))) * up;
  }
  return hidden;
}

}  // namespace

std::vector<Input> routed_inputs(const RoutedForm& form, const Size& size, std::vector<Input> (*dense)(const Size&)) {
  std::vector<Input> inputs{{.name = "x", .type = {DType::BF16, {size.m, size.n}}, .rows = Rows::Tokens},
                            {.name = "logits", .type = {DType::F32, {size.m, size.experts}}, .sets = kLogitSets}};
  const std::array<std::pair<std::string, Size>, 2> matmuls{
      {{"1", {size.m, 2 * size.k, size.n}}, {"2", {size.m, size.n, size.k}}}};
  for (const auto& [suffix, matmul] : matmuls) {
    for (Input input : dense(matmul)) {
      input.name += suffix;
      input.type.shape.insert(input.type.shape.begin(), size.experts);
      if (input.constant) inputs.push_back(std::move(input));
    }
  }
  for (const auto& [suffix, matmul] : std::span(matmuls).first(form.is_gpt_oss ? 2 : 0))
    inputs.push_back({.name = "bias" + suffix, .type = {DType::BF16, {size.experts, matmul.n}}, .deviation = 0.25});
  return inputs;
}

Value routed_output(const RoutedForm& form, const Size& size, std::span<const Value> inputs) {
  const Shape block(form.block.begin(), form.block.end());
  JoinedExperts experts{QuantizedValue{inputs[kGateUp], inputs[kGateUpScales], block},
                        QuantizedValue{inputs[kDown], inputs[kDownScales], block}};
  ExpertLayerOptions options;
  if (form.quantizes) options.quantize_to = DType::E4M3;
  if (form.is_gpt_oss) {
    experts = {experts.gate_up, experts.down, /*interleaved=*/true, inputs[kGateUpBias], inputs[kDownBias]};
    options.glu = {kLimit, kAlpha, 1};
  }
  const auto [indices, weights] = choose_experts(inputs[kLogits], size.top_k);
  return expert_layer(inputs[kTokens], indices, weights, experts, options);
}

Tensor routed_reference(const RoutedForm& form, const Size& size, std::span<const SharedTensor> inputs,
                        const Sample& sample) {
  const auto bias = [&](Place place) { return form.is_gpt_oss ? inputs[place].get() : nullptr; };
  const Projection gate_up(form, *inputs[kGateUp], *inputs[kGateUpScales], bias(kGateUpBias));
  const Projection down(form, *inputs[kDown], *inputs[kDownScales], bias(kDownBias));
  const int64_t columns = std::ssize(sample.columns);
  Vector sums(sample.rows.size() * columns);
  parallel_for(std::ssize(sample.rows), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Vector x = gate_up.input(row_of(*inputs[kTokens], sample.rows[i]));
      const Vector logits = row_of(*inputs[kLogits], sample.rows[i]);
      std::vector<int64_t> chosen(logits.size());
      std::iota(chosen.begin(), chosen.end(), 0);
      std::ranges::stable_sort(chosen, std::greater(), [&](int64_t expert) { return logits[expert]; });
      chosen.resize(size.top_k);
      double total = 0;
      for (const int64_t expert : chosen) total += std::exp(logits[expert]);
      for (const int64_t expert : chosen) {
        const Vector hidden = down.input(hidden_of(form, size, gate_up, expert, x));
        for (int64_t j = 0; j < columns; ++j)
          sums[i * columns + j] += std::exp(logits[expert]) / total * down.at(expert, sample.columns[j], hidden);
      }
    }
  });
  return {{DType::F32, {std::ssize(sample.rows), columns}}, sums};
}

}  // namespace fusemm::bench
