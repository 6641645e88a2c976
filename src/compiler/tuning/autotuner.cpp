#include "compiler/tuning/autotuner.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "compiler/tuning/sample.h"
#include "compiler/tuning/workbench.h"
#include "support/text.h"

namespace fusemm::compiler {
namespace {

constexpr int64_t kRotatedBytes = 200'000'000;  // Far more than L2 holds.
constexpr int64_t kMostCopies = 64;
constexpr double kLeastReplayUs = 300;  // Hides the cost of launching the graph itself.
constexpr int kFinalists = 4;
constexpr int kMostReferencesTried = 3;

/// The buffers that in a model come from memory and not from L2: a cache, those that are packed, or else B's.
std::set<plan::BufferId> weights_of(const Task& task) {
  if (const plan::Attention* attention = task.attention()) return {attention->keys.buffer, attention->values.buffer};
  std::set<plan::BufferId> weights;
  const plan::Matmul* matmul = task.matmul();
  if (matmul == nullptr) return weights;
  const auto is_packed = [&](const plan::Operand& operand) { return task.buffers[operand.data.buffer].is_immutable(); };
  const plan::Operand& operand = is_packed(matmul->a) && !is_packed(matmul->b) ? matmul->a : matmul->b;
  for_each_part(operand, [&](const plan::Access& part) { weights.insert(part.buffer); });
  return weights;
}

TuningReport::Step blank_report(const Job& job, const plan::Target& target) {
  const RecordKey key = record_key(job.task, target);
  const auto [batch, m, n] = job.task.extent();
  TuningReport::Step report{.kind = job.task.kind(),
                            .signature = key.signature,
                            .bucket = key.bucket,
                            .batch = batch,
                            .m = m,
                            .n = n,
                            .k = job.task.k(),
                            .floor_us = plan::roofline_of(job.task.step, target).us(),
                            .untuned = job.choice.best_index()};
  for (const auto& [backend, candidate] : job.choice.contenders()) {
    report.candidates.push_back({backend, candidate.kernel, candidate.estimated_us});
  }
  return report;
}

}  // namespace

Autotuner::Autotuner(const Job& job, const Platform& platform, std::vector<Memory> buffers, Timer timer)
    : job_(job),
      contenders_(job.choice.contenders()),
      device_(platform.device()),
      timer_(std::move(timer)),
      report_(blank_report(job, platform.target)),
      launchers_(contenders_.size()),
      buffers_(std::move(buffers)) {
  for (const plan::Access& output : job.task.outputs()) {
    const plan::BufferId id = output.buffer;
    if (std::ranges::count(outputs_, id, &OutputCheck::buffer) > 0) continue;
    buffers_[id] = outputs_.emplace_back(job.task, id, device_).actual();
  }
  int64_t scratch_bytes = 0;
  int64_t state_bytes = 0;
  for (const Contender& contender : contenders_) {
    scratch_bytes = std::max(scratch_bytes, contender.candidate.scratch_bytes);
    state_bytes = std::max(state_bytes, contender.candidate.state_bytes);
  }
  scratch_ = filled_memory(device_, scratch_bytes, kPoison);
  state_ = filled_memory(device_, state_bytes, {});
  copy_weights();
}

void Autotuner::copy_weights() {
  const std::set<plan::BufferId> weights = weights_of(job_.task);
  int64_t bytes = 0;
  for (const plan::BufferId id : weights) bytes += std::ssize(buffers_[id]);
  const int64_t copies = bytes == 0 ? 1 : std::min(kMostCopies, ceil_div(kRotatedBytes, bytes));
  pointers_.assign(copies, pointers_to(buffers_));
  for (const plan::BufferId id : weights) {
    const Memory& original = buffers_[id];
    const int64_t stride = round_up(std::ssize(original), kAlignment);
    const Memory& others = weight_copies_.emplace_back(device_, stride * (copies - 1));
    for (int64_t copy = 1; copy < copies; ++copy) {
      others.copy_from(original.data(), original.size(), stride * (copy - 1));
      pointers_[copy][id] = others.data() + stride * (copy - 1);
    }
  }
}

TuningReport::Step Autotuner::run(const std::function<void(int64_t, int64_t)>& progress) {
  const int count = static_cast<int>(contenders_.size());
  progress(0, count + 1);
  const bool has_expected_outputs = find_expected_outputs();
  for (int index = 0; index < count; ++index) {
    attempt(index, [&] {
      if (!has_expected_outputs) fail("not checked: none of the trusted candidates agreed with the CPU");
      run_on_poison(index);
      check(index);
      time(index, /*least_launches=*/2, /*repeats=*/1);
    });
    progress(index + 1, count + 1);
  }
  for (const int index : finalists()) {
    TuningReport::Candidate& finalist = report_.candidates[index];
    finalist.finalist = attempt(index, [&] { time(index, /*least_launches=*/8, /*repeats=*/5); });
    if (finalist.finalist && (!report_.winner || finalist.us < report_.candidates[*report_.winner].us)) {
      report_.winner = index;
    }
  }
  progress(count + 1, count + 1);
  return report_;
}

// The CPU's result for a small task. For a large one, that of a trusted candidate which agrees with the CPU's sample.
bool Autotuner::find_expected_outputs() {
  const Sample sample(job_.task);
  std::vector<Memory> expected_buffers = buffers_;
  for (const OutputCheck& output : outputs_) expected_buffers[output.buffer()] = output.expected();
  if (sample.is_whole()) {
    sample.overwrite(expected_buffers);
    return true;
  }
  int tried = 0;
  for (const int index : trust_order()) {
    if (!attempt(index, [&] { run_on_poison(index); })) continue;
    for (const OutputCheck& output : outputs_) {
      output.expected().copy_from(output.actual().data(), output.actual().size(), 0);
    }
    sample.overwrite(expected_buffers);
    if (attempt(index, [&] { check(index); })) return true;
    if (++tried == kMostReferencesTried) break;
  }
  return false;
}

// A vendor's library shares no code with our kernels, and the portable kernel little with the others.
std::vector<int> Autotuner::trust_order() const {
  std::vector<int> order(contenders_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int index) {
    const plan::Candidate& candidate = contenders_[index].candidate;
    return std::tuple(static_cast<bool>(candidate.source), !candidate.kernel.starts_with("portable"), index);
  });
  return order;
}

// The cost model's choice comes first, so that it wins a tie.
std::vector<int> Autotuner::finalists() const {
  std::vector<int> fastest;
  for (int index = 0; index < contenders_.size(); ++index) {
    if (report_.candidates[index].failure.empty()) fastest.push_back(index);
  }
  std::ranges::sort(fastest, {}, [&](int index) { return std::pair(report_.candidates[index].us, index); });
  if (fastest.size() > kFinalists) fastest.resize(kFinalists);
  std::erase(fastest, report_.untuned);
  fastest.insert(fastest.begin(), report_.untuned);
  return fastest;
}

bool Autotuner::attempt(int index, const std::function<void()>& action) {
  TuningReport::Candidate& candidate = report_.candidates[index];
  if (!candidate.failure.empty()) return false;
  try {
    action();
    return true;
  } catch (const Error& error) {
    candidate.failure = error.what();
    candidate.us = 0;
  }
  try {
    synchronize(device_, nullptr);
    state_.fill({});
  } catch (const Error&) {
    fail("tuning {} stopped: {} {} left the GPU unusable: {}", job_.description, candidate.backend, candidate.kernel,
         candidate.failure);
  }
  return false;
}

void Autotuner::launch(int index, int copy, void* stream) const {
  launchers_[index]({pointers_[copy], scratch_.data(), state_.data(), stream});
}

void Autotuner::run_on_poison(int index) {
  if (!launchers_[index]) launchers_[index] = contenders_[index].candidate.load();
  for (const OutputCheck& output : outputs_) output.actual().fill(output.poison());
  launch(index, 0, nullptr);
  synchronize(device_, nullptr);
}

void Autotuner::check(int index) {
  double& worst_error = report_.candidates[index].relative_error;
  for (const OutputCheck& output : outputs_) {
    const Verdict verdict = output.compare();
    worst_error = std::max(worst_error, verdict.relative_error);
    if (!verdict.failure.empty()) fail("{}", verdict.failure);
    had_blank_output_ |= verdict.is_blank;
  }
  if (std::ranges::any_of(state_.read(), [](std::byte byte) { return byte != std::byte{}; })) {
    fail("it does not leave the state zero");
  }
}

void Autotuner::time(int index, int least_launches, int repeats) {
  const int64_t copies = std::ssize(pointers_);
  const auto enough = static_cast<int64_t>(kLeastReplayUs / (report_.floor_us + 3));
  const int64_t launches = round_up(std::max<int64_t>(least_launches, enough), copies);
  const auto enqueue = [&](int i, void* stream) { launch(index, static_cast<int>(i % copies), stream); };
  report_.candidates[index].us = timer_(enqueue, static_cast<int>(launches), repeats);
  check(index);  // Launches with PDL can go wrong where a lone one does not.
}

}  // namespace fusemm::compiler
