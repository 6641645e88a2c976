#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <regex>
#include <sstream>

#include "bench/calibration/matmuls.h"
#include "support/files.h"
#include "support/text.h"

namespace fusemm::bench {
namespace {

using native::Share;
using Constants = std::vector<double>;

struct Timed {
  const Option* option;
  double us;
};

struct Observed {
  const Subject* subject;
  std::vector<Share> load;
  std::vector<Timed> options;
  double best_us = INFINITY;
};

std::vector<Share> load_of(const Subject& subject) {
  std::map<double, double> batches;
  const plan::Matmul& matmul = *subject.task.matmul();
  if (subject.counts.empty()) batches[static_cast<double>(matmul.m)] = static_cast<double>(matmul.batch);
  for (const double count : subject.counts) batches[count] += count > 0 ? 1 : 0;
  std::vector<Share> load;
  for (const auto& [m, batch] : batches) load.push_back({batch, m});
  return load;
}

std::vector<Observed> read_times(const std::vector<Subject>& subjects, const std::string& path) {
  std::istringstream lines(read_file(path));
  std::map<std::string, double> times;
  for (std::string line; std::getline(lines, line);) {
    times[line.substr(0, line.rfind(','))] = std::atof(line.substr(line.rfind(',') + 1).c_str());
  }
  std::vector<Observed> all;
  for (const Subject& subject : subjects) {
    Observed observed{&subject, load_of(subject)};
    for (const Option& option : subject.options) {
      const auto found = times.find(subject.name + "," + option.candidate.kernel);
      if (found == times.end()) continue;
      observed.options.push_back({&option, found->second});
      observed.best_us = std::min(observed.best_us, found->second);
    }
    if (!observed.options.empty()) all.push_back(observed);
  }
  return all;
}

/// The time lost by choosing as the model says, smoothed over near ties, and the error of the estimates. That counts
/// most for the quickest options, and little where all of a matmul's share it.
double loss_of(const std::vector<Observed>& all, const Constants& start, const Constants& constants) {
  constexpr double kSharpness = 60, kFocus = 4, kErrorWeight = 10, kBiasWeight = 0.5, kStiffness = 2e-4;
  double loss = 0;
  for (const auto& [subject, load, options, best_us] : all) {
    double weights = 1e-300, lost = 0, count = 0, bias = 0, squares = 0;
    for (const auto& [option, us] : options) {
      const double estimate = std::log(option->estimate_us(load, constants) / best_us);
      const double actual = std::log(us / best_us);
      const double weight = std::exp(-kSharpness * std::clamp(estimate, -4.0, 4.0));
      weights += weight;
      lost += weight * actual;
      const double relevance = std::exp(-kFocus * actual);
      count += relevance;
      bias += relevance * (estimate - actual);
      squares += relevance * (estimate - actual) * (estimate - actual);
    }
    const double common = std::pow(bias / count, 2), own = squares / count - common;
    loss += (lost / weights + kErrorWeight * own + kBiasWeight * common) / static_cast<double>(all.size());
  }
  // A constant that the times say nothing about stays where it is.
  for (std::size_t i = 0; i < start.size(); ++i) loss += kStiffness * std::pow(std::log(constants[i] / start[i]), 2);
  return loss;
}

/// How much slower than the best of those timed the choice is, family by family, under the constants as compiled.
void report(const std::vector<Observed>& all) {
  std::map<std::string, std::pair<double, int>> families;
  for (const auto& [subject, load, options, best_us] : all) {
    const auto& [option, us] = options.front();
    const bool is_choice = option == subject->options.data();
    if (!is_choice || us > 1.05 * best_us) {
      std::cout << format("{}: {} is {}\n", subject->name, subject->options[0].candidate.kernel,
                          is_choice ? format("{:.2f} times the best", us / best_us) : "not timed");
    }
    if (!is_choice) continue;
    auto& [logs, count] = families[subject->name.substr(0, subject->name.find(','))];
    logs += std::log(us / best_us);
    ++count;
  }
  for (const auto& [family, sum] : families) {
    std::cout << format("{}: {:.3f} times the best over {} matmuls\n", family, std::exp(sum.first / sum.second),
                        sum.second);
  }
}

void write_constants(const std::string& file, std::string_view gpu, const Constants& constants) {
  const std::string whole = read_file(file);
  const std::size_t start = whole.find(".fitted = {", whole.find(format("\"{}\"", gpu)));
  if (start == std::string::npos) fail("{} has no constants for the {}", file, gpu);
  std::string text = whole.substr(0, start), rest = whole.substr(start);
  const std::regex initializer(" = [0-9][-0-9.e+]*");
  for (const double constant : constants) {
    std::smatch match;
    if (!std::regex_search(rest, match, initializer)) fail("{} does not have {} constants", file, constants.size());
    text += format("{} = {:g}", match.prefix().str(), std::stod(format("{:.3g}", constant)));
    rest = match.suffix();
  }
  write_file_atomically(file, text + rest);
}

}  // namespace

void fit_constants(const std::vector<Subject>& subjects, const Constants& start, const std::string& times,
                   const std::string& file, int rounds, std::size_t last) {
  const std::vector<Observed> all = read_times(subjects, times);
  if (rounds == 0) return report(all);
  Constants best = start;
  double least = loss_of(all, start, best);
  std::cout << format("loss {:.4f}\n", least);
  std::mt19937 random;
  std::normal_distribution<double> normal;
  for (int round = 0; round < rounds; ++round) {
    Constants trial = best;
    const double reach = 0.5 * std::pow(0.5, random() % 5);
    for (int changes = 1 + round % 3; changes > 0; --changes)
      trial[trial.size() - last + random() % last] *= std::exp(reach * normal(random));
    if (const double loss = loss_of(all, start, trial); loss < least) {
      least = loss;
      best = trial;
    }
  }
  std::cout << format("loss {:.4f}\n", least);
  write_constants(file, "H100", best);
}

}  // namespace fusemm::bench
