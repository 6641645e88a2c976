// Changed bytes seldom get past a parser. So half of the mutations swap a whole word or number instead, which leaves
// the syntax sound and reaches the checks on shapes and attributes.

#include <algorithm>
#include <array>
#include <cctype>
#include <random>
#include <vector>

#include "harness.h"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

constexpr auto kEdges =
    std::to_array<std::string_view>({"0", "1", "2", "3", "-1", "65", "2147483648", "4294967296", "72057594037927936",
                                     "9223372036854775807", "-9223372036854775808", ""});

bool is_digit(unsigned char c) { return std::isdigit(c) != 0; }
bool is_in_word(unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-'; }

std::vector<std::string_view> runs_in(std::string_view text, bool (*belongs)(unsigned char)) {
  std::vector<std::string_view> runs;
  for (auto end = text.begin(), first = end; (first = std::find_if(end, text.end(), belongs)) != text.end();) {
    end = std::find_if_not(first, text.end(), belongs);
    runs.emplace_back(first, end);
  }
  return runs;
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most, unsigned seed) {
  std::mt19937 random(seed);
  const std::string_view text = fusemm::fuzz::text_of(data, size);
  if (random() % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  const bool swaps_number = random() % 2 == 0;
  const std::vector<std::string_view> runs = runs_in(text, swaps_number ? is_digit : is_in_word);
  if (runs.empty()) return LLVMFuzzerMutate(data, size, most);
  const std::string_view old = runs[random() % runs.size()];
  const std::string_view fresh = swaps_number ? kEdges[random() % kEdges.size()] : runs[random() % runs.size()];

  // Everywhere at once, or shapes that must agree would never change.
  const bool is_everywhere = random() % 2 == 0;
  std::string changed(text);
  for (auto run = runs.rbegin(); run != runs.rend(); ++run) {
    if (is_everywhere ? *run == old : run->data() == old.data())
      changed.replace(run->data() - text.data(), run->size(), fresh);
  }
  changed.resize(std::min(changed.size(), most));
  std::ranges::copy(changed, data);
  return changed.size();
}
