#include <cmath>
#include <vector>

#include "eval/elements.h"
#include "fusemm/evaluate.h"
#include "support/text.h"

namespace fusemm {
namespace {

// Folds the pairs of each chunk into a Summary of its own, so that totals do not depend on the number of threads.
template <class Summary, class Visit>
std::vector<Summary> summarize(const Tensor& got, const Tensor& want, const Visit& visit) {
  const int64_t elements = want.type().elements();
  std::vector<Summary> summaries(ceil_div(elements, eval::kChunkSize));
  eval::for_each_chunk(elements, [&](int64_t first, int64_t count) {
    eval::Chunk gots;
    eval::Chunk wants;
    eval::read_as(DType::F64, got, first, std::span(gots).first(count));
    eval::read_as(DType::F64, want, first, std::span(wants).first(count));
    Summary summary;
    for (int64_t i = 0; i < count; ++i) visit(summary, first + i, gots[i].real, wants[i].real);
    summaries[first / eval::kChunkSize] = summary;
  });
  return summaries;
}

bool both_finite(double a, double b) { return std::isfinite(a) && std::isfinite(b); }

// Long doubles, where they are wider, hold the square of any double.
struct Totals {
  long double error_squared = 0, want_squared = 0;
  int64_t finite = 0, mismatched = 0, first_mismatch = -1;

  void add(const Totals& later) {
    error_squared += later.error_squared;
    want_squared += later.want_squared;
    finite += later.finite;
    if (mismatched == 0) first_mismatch = later.first_mismatch;
    mismatched += later.mismatched;
  }
};

Totals totals_of(const Tensor& got, const Tensor& want) {
  const auto visit = [](Totals& totals, int64_t index, double a, double b) {
    if (both_finite(a, b)) {
      const long double wide = b;
      totals.error_squared += (a - wide) * (a - wide);
      totals.want_squared += wide * wide;
      ++totals.finite;
    } else if (a != b && !(std::isnan(a) && std::isnan(b))) {
      totals.add({.mismatched = 1, .first_mismatch = index});
    }
  };
  Totals totals;
  for (const Totals& part : summarize<Totals>(got, want, visit)) totals.add(part);
  return totals;
}

struct Worst {
  double error = 0;
  int64_t index = -1;

  void add(const Worst& later) {
    if (later.error > error) *this = later;
  }
};

Worst worst_of(const Tensor& got, const Tensor& want, double typical) {
  const auto visit = [&](Worst& worst, int64_t index, double a, double b) {
    if (a != b && both_finite(a, b)) worst.add({std::abs(a - b) / (std::abs(b) + typical), index});
  };
  Worst worst;
  for (const Worst& part : summarize<Worst>(got, want, visit)) worst.add(part);
  return worst;
}

}  // namespace

bool Comparison::within(double tolerance) const {
  return mismatched_non_finites == 0 && relative_error <= tolerance && worst_error <= 6 * tolerance;
}

Comparison compare(const Tensor& got, const Tensor& want) {
  if (got.type() != want.type()) fail("compare: got {}, but want {}", to_string(got.type()), to_string(want.type()));
  const Totals totals = totals_of(got, want);
  Comparison comparison{.mismatched_non_finites = totals.mismatched, .worst_index = totals.first_mismatch};
  if (totals.error_squared > 0) {
    const Worst worst = worst_of(got, want, static_cast<double>(std::sqrt(totals.want_squared / totals.finite)));
    comparison.relative_error = static_cast<double>(std::sqrt(totals.error_squared / totals.want_squared));
    comparison.worst_error = worst.error;
    if (totals.mismatched == 0) comparison.worst_index = worst.index;
  }
  if (comparison.worst_index >= 0) {
    comparison.worst_got = got.at(comparison.worst_index);
    comparison.worst_want = want.at(comparison.worst_index);
  }
  return comparison;
}

std::string to_string(const Comparison& comparison) {
  if (comparison.worst_index < 0) return "no difference";
  const std::string example = format("element {} is {:.7g}, expected {:.7g}", comparison.worst_index,
                                     comparison.worst_got, comparison.worst_want);
  if (comparison.mismatched_non_finites > 0) {
    return format("NaN or infinity differs in {} element{}; {}", comparison.mismatched_non_finites,
                  comparison.mismatched_non_finites == 1 ? "" : "s", example);
  }
  return format("relative error {:.1e}; at worst, {}", comparison.relative_error, example);
}

double default_tolerance(DType dtype) {
  const ir::TypeInfo& type = ir::info(dtype);
  if (ir::is_narrow_float(dtype)) return std::ldexp(0.32, -type.mantissa);
  if (type.bits <= 16) return dtype == DType::Pred ? 0 : (ir::is_sub_byte(dtype) ? 0.08 : 0.02);
  if (!ir::is_float(dtype)) return 0;
  return dtype == DType::F32 ? 0.01 : 1e-9;
}

}  // namespace fusemm
