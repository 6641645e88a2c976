#include "compiler/choice.h"

#include <algorithm>

#include "compiler/units.h"
#include "support/text.h"

namespace fusemm::compiler {

Choice::Choice(const Task& task, const plan::Target& target, std::span<const Backend> backends,
               std::string_view kernel_prefix, const plan::Pdl& pdl, bool batch_invariant) {
  if (kernel_prefix.starts_with("attention") != (task.attention() != nullptr)) kernel_prefix = "";
  const plan::Request request{task.step, task.buffers, target, pdl, kernel_prefix, batch_invariant};
  if (task.matmul() != nullptr) kernel_prefix_ = kernel_prefix;
  if (task.matmul() == nullptr) {
    ask(backends.front(), request, task.attention() != nullptr ? kernel_prefix : "");
    return;
  }
  for (const Backend& backend : backends) {
    if (backend.exclusion.empty()) {
      ask(backend, request, kernel_prefix);
    } else {
      refusals_.push_back({backend.name, backend.exclusion});
    }
  }
}

void Choice::ask(const Backend& backend, const plan::Request& request, std::string_view kernel_prefix) {
  plan::Offer offer = backend.offer(request);
  const std::size_t before = contenders_.size();
  std::vector<std::string> others;
  for (plan::Candidate& candidate : offer.candidates) {
    if (candidate.kernel.starts_with(kernel_prefix)) {
      contenders_.push_back({backend.name, std::move(candidate)});
    } else {
      others.push_back(std::move(candidate.kernel));
    }
  }
  if (offer.unlisted) {
    unlisted_[backend.name] = std::move(offer.unlisted);
    if (contenders_.size() == before) add_unlisted(backend.name, kernel_prefix, /*whole=*/false);
  }
  if (contenders_.size() > before) return;
  if (!others.empty()) offer.refusal = format("no kernel starts with '{}'; it offers {}", kernel_prefix, join(others));
  blames_epilogue_ |= offer.blames_epilogue;
  refusals_.push_back({backend.name, std::move(offer.refusal)});
}

void Choice::add_unlisted(const std::string& backend, std::string_view kernel, bool whole) {
  const auto find = unlisted_.find(backend);
  if (find == unlisted_.end() || !kernel.starts_with(kernel_prefix_)) return;
  std::optional<plan::Candidate> candidate = find->second(kernel);
  if (!candidate || (whole && candidate->kernel != kernel)) return;
  const auto last = std::ranges::find(contenders_.rbegin(), contenders_.rend(), backend, &Contender::backend);
  contenders_.insert(last == contenders_.rend() ? contenders_.end() : last.base(), {backend, std::move(*candidate)});
}

std::vector<const plan::Candidate*> Choice::rest_of_bucket() const {
  std::vector<const plan::Candidate*> rest;
  if (is_tuned() || !kernel_prefix_.empty()) return rest;
  for (const Contender& contender : contenders_) {
    if (contender.candidate.serves_bucket) rest.push_back(&contender.candidate);
  }
  return rest;
}

bool Choice::is_first_of_its_backend(int index) const {
  return index == 0 || contenders_[index - 1].backend != contenders_[index].backend;
}

int Choice::best_index() const {
  if (recorded_) return *recorded_;
  int best = 0;
  for (int i = 1; i < contenders_.size(); ++i) {
    const bool is_faster = contenders_[i].candidate.estimated_us < contenders_[best].candidate.estimated_us;
    if (is_faster && is_first_of_its_backend(i)) best = i;
  }
  return best;
}

void Choice::prefer(const Record& record) {
  const auto is_recorded = [&](const Contender& contender) {
    return contender.backend == record.backend && contender.candidate.kernel == record.kernel;
  };
  if (std::ranges::none_of(contenders_, is_recorded)) add_unlisted(record.backend, record.kernel, /*whole=*/true);
  const auto found = std::ranges::find_if(contenders_, is_recorded);
  if (found != contenders_.end()) recorded_ = static_cast<int>(found - contenders_.begin());
}

void Choice::drop_best(std::string_view failure) {
  const auto dropped = contenders_.begin() + best_index();
  // Without NVRTC, dozens fail for one reason.
  const bool is_repeat = std::ranges::any_of(refusals_, [&](const Explanation::Declined& earlier) {
    return earlier.backend == dropped->backend && earlier.reason.ends_with(failure);
  });
  if (!is_repeat)
    refusals_.push_back({dropped->backend, format("{} did not load: {}", dropped->candidate.kernel, failure)});
  contenders_.erase(dropped);
  recorded_.reset();
}

std::string Choice::reason_for_losing(const plan::Candidate& loser) const {
  if (is_tuned()) return "lost when the step was tuned";
  return format("estimated at {}, against {}", time_text(loser.estimated_us), time_text(best().candidate.estimated_us));
}

std::vector<Explanation::Declined> Choice::declined() const {
  std::vector<Explanation::Declined> declined;
  for (int i = 0; i < contenders_.size(); ++i) {
    const auto& [backend, candidate] = contenders_[i];
    if (!is_first_of_its_backend(i) || backend == best().backend) continue;
    declined.push_back({backend, reason_for_losing(candidate)});
  }
  declined.insert(declined.end(), refusals_.begin(), refusals_.end());
  return declined;
}

}  // namespace fusemm::compiler
