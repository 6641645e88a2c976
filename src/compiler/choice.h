#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "compiler/records.h"
#include "compiler/task.h"
#include "fusemm/explain.h"
#include "plan/family.h"

namespace fusemm::compiler {

struct Backend {
  std::string name;
  plan::Backend offer = nullptr;
  std::string exclusion;  ///< Why the options keep it from matmuls, if they do.
  std::vector<plan::Family> families;
};

struct Contender {
  std::string backend;
  plan::Candidate candidate;
};

/// The ways to run one task, and which of them is the best candidate.
class Choice {
 public:
  /// Maps and attention go to the first back end, and matmuls to all that are not excluded. Only kernels whose text
  /// starts with `kernel_prefix` compete: for attention if it starts with that word, and otherwise for matmuls.
  Choice(const Task& task, const plan::Target& target, std::span<const Backend> backends,
         std::string_view kernel_prefix, const plan::Pdl& pdl, bool batch_invariant = false);

  /// Back end by back end, each in its own order of preference. If there is none, `declined` says why.
  const std::vector<Contender>& contenders() const { return contenders_; }
  /// The recorded one, or else the one with the least estimate among the first of each back end.
  int best_index() const;
  const Contender& best() const { return contenders_[best_index()]; }
  bool is_tuned() const { return recorded_.has_value(); }
  /// The generated kernels that other token counts of M's bucket would have, unless a record or the options choose.
  std::vector<const plan::Candidate*> rest_of_bucket() const;

  /// Does nothing if the record's kernel is not on offer.
  void prefer(const Record& record);
  /// Makes the next one the best, for one that would not load.
  void drop_best(std::string_view failure);

  /// Those that refused, failed or lost.
  std::vector<Explanation::Declined> declined() const;
  /// Whether a back end refused only because its epilogue would not keep the numerics.
  bool blames_epilogue() const { return blames_epilogue_; }

 private:
  void ask(const Backend& backend, const plan::Request& request, std::string_view kernel_prefix);
  void add_unlisted(const std::string& backend, std::string_view kernel, bool whole);
  bool is_first_of_its_backend(int index) const;
  std::string reason_for_losing(const plan::Candidate& loser) const;

  std::string kernel_prefix_;
  std::vector<Contender> contenders_;
  std::map<std::string, decltype(plan::Offer::unlisted)> unlisted_;  ///< By back end.
  std::vector<Explanation::Declined> refusals_;
  std::optional<int> recorded_;
  bool blames_epilogue_ = false;
};

}  // namespace fusemm::compiler
