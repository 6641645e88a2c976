#include "support/sha256.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "support/text.h"

namespace fusemm {
namespace {

using Word = std::uint32_t;
using State = std::array<Word, 8>;

constexpr std::size_t kBlockBytes = 64;

/// FIPS 180-4 takes its constants from the fractions of the first primes' roots.
template <std::size_t kCount>
std::array<Word, kCount> root_fractions(double degree) {
  std::array<Word, kCount> words{};
  std::size_t found = 0;
  for (int number = 2; found < kCount; ++number) {
    int factor = 2;
    while (number % factor != 0) ++factor;
    if (factor != number) continue;
    const double root = std::pow(number, 1 / degree);
    words[found++] = static_cast<Word>(std::ldexp(root - std::floor(root), 32));
  }
  return words;
}

std::array<Word, 64> schedule_of(std::string_view block) {
  std::array<Word, 64> words{};
  for (std::size_t i = 0; i < kBlockBytes; ++i) words[i / 4] = words[i / 4] << 8 | static_cast<std::uint8_t>(block[i]);
  for (std::size_t i = 16; i < words.size(); ++i) {
    const Word far = words[i - 15];
    const Word near = words[i - 2];
    words[i] = words[i - 16] + (std::rotr(far, 7) ^ std::rotr(far, 18) ^ (far >> 3)) + words[i - 7] +
               (std::rotr(near, 17) ^ std::rotr(near, 19) ^ (near >> 10));
  }
  return words;
}

void absorb(State& state, std::string_view blocks) {
  static const auto kRounds = root_fractions<64>(3);
  for (; !blocks.empty(); blocks.remove_prefix(kBlockBytes)) {
    const auto words = schedule_of(blocks);
    State next = state;
    for (std::size_t i = 0; i < words.size(); ++i) {
      const auto [a, b, c, d, e, f, g, h] = next;
      const Word first =
          h + (std::rotr(e, 6) ^ std::rotr(e, 11) ^ std::rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
      const Word second = (std::rotr(a, 2) ^ std::rotr(a, 13) ^ std::rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      next = {first + second, a, b, c, d + first, e, f, g};
    }
    for (std::size_t i = 0; i < state.size(); ++i) state[i] += next[i];
  }
}

}  // namespace

std::string sha256(std::string_view bytes) {
  static const State kStart = root_fractions<8>(2);
  State state = kStart;
  const std::size_t whole = bytes.size() - bytes.size() % kBlockBytes;
  absorb(state, bytes.substr(0, whole));

  std::string tail = std::string(bytes.substr(whole)) + '\x80';
  while ((tail.size() + 8) % kBlockBytes != 0) tail += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) tail += static_cast<char>(std::uint64_t{bytes.size()} * 8 >> shift);
  absorb(state, tail);

  std::string digest;
  for (const Word word : state) digest += format("{:08x}", word);
  return digest;
}

}  // namespace fusemm
