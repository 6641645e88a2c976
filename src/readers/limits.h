#pragma once

#include <cstddef>
#include <cstdint>

// What a program's text may ask of us. docs/reference/reliability.md lists these for users.
namespace fusemm::readers {

constexpr std::size_t kMaxTextBytes = std::size_t{512} << 20;
/// As they are written. This and the next bound the parsers' memory and time.
constexpr int64_t kMaxInstructions = 400'000;
/// Names, numbers and types, outside literals and skipped attributes.
constexpr int64_t kMaxTokens = 4'000'000;
/// How deep tuples, regions and calls may nest. It bounds every recursion in the readers.
constexpr int kMaxNesting = 256;
/// Tuples of tuples can double in size with every line of text.
constexpr int64_t kMaxTupleElements = 100'000;
/// Instructions and operands, with every call inlined.
constexpr int64_t kMaxInlinedSize = 4'000'000;
/// Names are only shown, so a longer one is cut. Every inlined copy of an instruction holds its name.
constexpr std::size_t kMaxNameBytes = 256;

}  // namespace fusemm::readers
