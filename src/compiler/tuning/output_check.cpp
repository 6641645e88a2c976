#include "compiler/tuning/output_check.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "fusemm/graph.h"
#include "support/text.h"

namespace fusemm::compiler {
namespace {

constexpr int64_t kChunk = 1024;
enum Sum : std::uint8_t { SquaredError, SquaredNorm, Lost, kSums };

/// How far two right results may lie apart, relative to their typical size.
double noise_of(const Task& task) {
  if (task.attention() != nullptr) return 5e-3;  // Its probabilities are rounded to 16 bits.
  const plan::Matmul* matmul = task.matmul();
  if (matmul == nullptr || matmul->accumulator != DType::F32) return 1e-4;
  if (matmul->compute == DType::F32 && matmul->precision == Precision::Highest) return 1e-4;
  if (matmul->compute != DType::E4M3 || matmul->precision != Precision::Fast) return 5e-3;
  return 1e-2 * std::max(1.0, static_cast<double>(matmul->k) / 8192);
}

/// How far a value moves, relative to its size, when noise tips its rounding the other way.
double jump_of(DType from, DType to) {
  if (!ir::is_float(to)) return ir::is_float(from) ? 0x1p-2 : 0;
  return bits_of(to) >= 32 ? 0 : std::ldexp(1, -ir::info(to).mantissa);
}

/// The coarsest rounding on the way to a buffer.
double largest_jump(const plan::Expression& expression, plan::BufferId buffer) {
  std::vector<double> jumps;
  for (const plan::Value& value : expression.values) {
    const bool rounds_to_whole = value.op >= ir::Op::Floor && value.op <= ir::Op::RoundAway;
    double jump = 0;
    for (const plan::ValueId id : value.operands) {
      jump =
          std::max({jump, jumps[id], jump_of(expression.values[id].dtype, rounds_to_whole ? DType::S8 : value.dtype)});
    }
    jumps.push_back(jump);
  }
  double largest = 0;
  for (const plan::Store& store : expression.stores) {
    if (store.access.buffer != buffer) continue;
    largest =
        std::max({largest, jumps[store.value], jump_of(expression.values[store.value].dtype, store.access.dtype)});
  }
  return largest;
}

// A fraction noise / jump of the elements jump. Among few elements, that fraction may be far higher by chance.
double tolerance_for(const Task& task, plan::BufferId buffer, DType dtype) {
  double jump = task.has_expression() ? largest_jump(task.expression(), buffer) : jump_of(DType::F32, dtype);
  if (task.matmul() != nullptr && task.matmul()->combine)
    jump = std::max(jump, largest_jump(task.matmul()->combine->body, buffer));
  const double noise = std::max(noise_of(task), std::min(jump, 0x1p-8));
  const int64_t elements = std::clamp<int64_t>(task.buffers[buffer].bytes * 8 / bits_of(dtype), 1, kChunk);
  return noise + std::sqrt(noise * jump) + jump * std::min(1.0, 4 / std::sqrt(static_cast<double>(elements)));
}

DType stored_type(const Task& task, plan::BufferId buffer) {
  const std::vector<plan::Access> outputs = task.outputs();
  const DType dtype = std::ranges::find(outputs, buffer, &plan::Access::buffer)->dtype;
  return dtype == DType::Pred ? DType::U8 : dtype;
}

/// Above this, noise may tip a right result into NaN or infinity.
double near_overflow(DType dtype) {
  constexpr double kOfF32 = 3e38;  // In which the outputs are compared.
  const double largest = ir::largest(dtype);
  return ir::is_float(dtype) && largest < kOfF32 ? std::ldexp(1.5, std::ilogb(largest)) : kOfF32;
}

Graph comparison_graph(DType dtype, int64_t chunks) {
  Graph graph;
  const Value actual = convert(graph.parameter({dtype, {chunks, kChunk}}), DType::F32);
  const Value expected = convert(graph.parameter({dtype, {chunks, kChunk}}), DType::F32);
  const Value both_finite = is_finite(actual) & is_finite(expected);
  const Value error = select(both_finite, actual - expected, 0);
  const Value kept = select(both_finite, expected, 0);
  const Value is_lost = ~both_finite & ((abs(actual) < near_overflow(dtype)) | (abs(expected) < near_overflow(dtype)));
  graph.output(reduce_sum(error * error, {1}));
  graph.output(reduce_sum(kept * kept, {1}));
  graph.output(reduce_sum(convert(is_lost, DType::F32), {1}));
  return graph;
}

// Each of the sums starts at a multiple of 16 bytes.
int64_t padded(int64_t chunks) { return round_up(chunks, 4); }

}  // namespace

OutputCheck::OutputCheck(const Task& task, plan::BufferId buffer, Device device)
    : buffer_(buffer),
      dtype_(stored_type(task, buffer)),
      tolerance_(tolerance_for(task, buffer, dtype_)),
      // Never one, so that all sizes share their kernel.
      chunks_(ceil_div(task.buffers[buffer].bytes, ir::bytes_of(dtype_, kChunk)) + 1),
      comparison_(compile(comparison_graph(dtype_, chunks_), {.device = device, .use_tuning_records = false})),
      workspace_(comparison_),
      actual_(device, ir::bytes_of(dtype_, chunks_ * kChunk)),
      expected_(filled_memory(device, actual_.size(), poison())),
      sums_(device, kSums * padded(chunks_) * sizeof(float)) {}

// Large numbers in the padding would swamp the norm.
std::byte OutputCheck::poison() const {
  if (!ir::is_unsigned(dtype_)) return kPoison;
  return bits_of(dtype_) > 8 ? std::byte{0} : std::byte{1};
}

Verdict OutputCheck::compare() const {
  const auto part = [&](float* sums, Sum sum) { return std::span(sums + sum * padded(chunks_), chunks_); };
  const auto on_device = [&](Sum sum) -> void* { return part(reinterpret_cast<float*>(sums_.data()), sum).data(); };
  sums_.fill(kPoison);
  comparison_.run(std::array<const void*, 2>{actual_.data(), expected_.data()},
                  std::array{on_device(SquaredError), on_device(SquaredNorm), on_device(Lost)}, workspace_.context());
  synchronize(comparison_.device(), nullptr);
  std::vector<float> sums(sums_.size() / sizeof(float));
  std::memcpy(sums.data(), sums_.read().data(), sums_.size());

  const std::span errors = part(sums.data(), SquaredError);
  const std::span norms = part(sums.data(), SquaredNorm);
  const std::span lost = part(sums.data(), Lost);
  const double norm = std::accumulate(norms.begin(), norms.end(), 0.0);
  const double error = std::accumulate(errors.begin(), errors.end(), 0.0);
  Verdict verdict{.relative_error = error == 0 ? 0 : std::sqrt(error / norm), .is_blank = norm == 0};
  for (int64_t chunk = 0; chunk < chunks_ && verdict.failure.empty(); ++chunk) {
    const double scale = std::max<double>(norms[chunk], norm / static_cast<double>(chunks_));
    const auto place = [&] { return format("elements {} to {}", chunk * kChunk, (chunk + 1) * kChunk - 1); };
    if (lost[chunk] != 0) {
      verdict.failure = format("{} of {} are unwritten, stray or not finite", lost[chunk], place());
    } else if (!(errors[chunk] <= tolerance_ * tolerance_ * scale)) {
      verdict.failure = format("relative error {:.1e} in {}, where {:.1e} is allowed", std::sqrt(errors[chunk] / scale),
                               place(), tolerance_);
    }
  }
  if (!verdict.failure.empty()) verdict.failure = format("wrong {} result: {}", name_of(dtype_), verdict.failure);
  return verdict;
}

}  // namespace fusemm::compiler
