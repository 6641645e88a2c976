#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/lowering.h"
#include "tests/support/reference.h"

// What a seed runs on a GPU: a graph from one of the generators, on a kernel that is picked at random.
namespace fusemm::test {

/// So many seeds in a row have the same form. NVRTC takes most of a seed's time otherwise.
inline constexpr int kSeedsPerForm = 8;

/// The native back end comes first, then the libraries that offer a kernel. An empty target is the present GPU.
std::vector<Case> programs_of(int seed, const std::string& target);

/// Whether a forced back end or kernel has turned a step down. Any other error is a fault.
bool is_refusal(std::string_view message);

/// Nothing for such a refusal.
std::optional<compiler::Lowering> lowering_of(const Case& each);

}  // namespace fusemm::test
