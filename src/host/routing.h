#pragma once

#include <cstdint>
#include <span>
#include <vector>

// Routing on the host, for the reference and the CPU back end.
namespace fusemm::host {

/// The places of the k largest scores, from the largest down. NaN is the largest, and ties go to the lower place.
std::vector<int64_t> top_k(std::span<const double> scores, int64_t k);

/// Gives each of the tokens' choices, k for each token, a row. The rows are sorted by expert and then by choice, and an
/// index outside [0, experts) is dropped, which sorts last. Returns four tables, end to end: each expert's count of
/// rows; each row's token; each choice's row, or -1 if it is dropped; and each row's choice.
std::vector<int64_t> sort_by_expert(std::span<const int64_t> indices, int64_t k, int64_t experts);

}  // namespace fusemm::host
