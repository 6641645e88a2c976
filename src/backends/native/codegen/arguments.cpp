#include "backends/native/codegen/arguments.h"

#include <algorithm>
#include <bit>

#include "support/text.h"

namespace fusemm::native {
namespace {

constexpr std::size_t kFixedWords = 3;

}  // namespace

ArgumentList::ArgumentList(const plan::Point& extent) : extent_(extent) {}

std::string ArgumentList::pointer(plan::BufferId buffer) {
  const auto index = std::ranges::find(buffers_, buffer) - buffers_.begin();
  if (index == std::ssize(buffers_)) buffers_.push_back(buffer);
  check_room();
  return format("p.buffer{}", index);
}

std::string ArgumentList::number(int64_t value) {
  numbers_.push_back(value);
  check_room();
  return format("p.number{}", numbers_.size() - 1);
}

std::size_t ArgumentList::size() const { return kFixedWords + buffers_.size() + numbers_.size(); }

void ArgumentList::check_room() const {
  if (size() > kCapacity) fail("one kernel would need more than {} addresses and strides", kCapacity);
}

std::string ArgumentList::declaration() const {
  // A map's extent may pass 2^31; a matmul's never does, and its kernels are quicker with 32-bit coordinates.
  const bool narrow = std::max(extent_[plan::Row], extent_[plan::Column]) <= INT32_MAX;
  std::string text = "struct Arguments {\n  uint32* state;\n";
  text += narrow ? "  alignas(8) int rows;\n  alignas(8) int columns;\n" : "  int64 rows;\n  int64 columns;\n";
  for (std::size_t i = 0; i < buffers_.size(); ++i) text += format("  char* buffer{};\n", i);
  for (std::size_t i = 0; i < numbers_.size(); ++i) text += format("  int64 number{};\n", i);
  return text + "};\n";
}

void ArgumentList::bind(const plan::Bindings& bindings, std::span<std::uint64_t> words) const {
  std::size_t next = 0;
  words[next++] = std::bit_cast<std::uint64_t>(bindings.state);
  words[next++] = bindings.rows != 0 ? bindings.rows : extent_[plan::Row];
  words[next++] = extent_[plan::Column];
  for (const plan::BufferId buffer : buffers_) words[next++] = std::bit_cast<std::uint64_t>(bindings.buffers[buffer]);
  for (const int64_t number : numbers_) words[next++] = number;
}

}  // namespace fusemm::native
