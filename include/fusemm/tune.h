#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fusemm/graph.h"
#include "fusemm/options.h"

namespace fusemm {

struct TuneOptions {
  ProgressCallback progress;
  /// Whether the winners go into the tuning file. Those of a forced back end or kernel never do.
  bool record = true;
  /// The caller's stream, if it has one. Tuning is refused while it is being captured.
  void* stream = nullptr;
};

struct TuningReport {
  struct Candidate {
    std::string backend;
    std::string kernel;
    double estimated_us = 0;    ///< By the cost model.
    double us = 0;              ///< Measured. 0 if it failed.
    bool finalist = false;      ///< Whether it was timed again, with care.
    double relative_error = 0;  ///< Of its worst result, in the 2-norm.
    std::string failure;        ///< Why it was discarded. Empty if it was not.
  };

  struct Step {
    std::string kind;
    std::string signature;  ///< Its key in the tuning file, with the GPU and the bucket.
    std::int64_t bucket = 0;
    std::int64_t batch = 1, m = 1, n = 1, k = 0;
    double floor_us = 0;
    std::vector<Candidate> candidates;  ///< In the order offered.
    std::optional<int> winner;          ///< Nothing if every candidate failed.
    int untuned = 0;                    ///< The cost model's choice.
  };

  std::string card;
  std::vector<Step> steps;  ///< Steps that repeat are tuned and listed once.
  std::string file;         ///< Where the winners were recorded. Empty if they were not.
  std::vector<std::string> warnings;

  /// For people: the best few of each step, the cost model's choice, and those discarded.
  std::string text() const;
  /// Everything.
  std::string json() const;
};

/// Times the candidates for each step on the GPU, discards those whose result is wrong, and records the fastest.
/// Later calls of `compile` and `explain` use the records, in any process.
TuningReport tune(const Graph& graph, const Options& options = {}, const TuneOptions& tune_options = {});
TuningReport tune(const Graph& graph, const Options& options, const ProgressCallback& progress);

/// FUSEMM_TUNING_FILE, or else tuning.json in the cache folder.
std::string tuning_file();

}  // namespace fusemm
