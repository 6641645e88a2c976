#include "compiler/units.h"

#include <array>

#include "support/text.h"

namespace fusemm::compiler {
namespace {

std::string three_digits(double value) { return format("{:.{}f}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0); }

}  // namespace

std::string time_text(double us) {
  if (us < 0.9995) return format("{:.0f} ns", us * 1000);
  return us < 999.5 ? three_digits(us) + " us" : three_digits(us / 1000) + " ms";
}

std::string amount_text(double amount, std::string_view unit) {
  if (amount < 1000) return format("{:.0f} {}", amount, unit);
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P"};
  std::size_t prefix = 0;
  for (; amount >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1000;
  return format("{} {}{}", three_digits(amount), kPrefixes[prefix], unit);
}

std::string count_text(int64_t count, std::string_view noun) {
  return format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string sizes_text(std::string_view kind, int64_t batch, int64_t m, int64_t n, int64_t k) {
  if (kind == "map" || kind == "route") return format("{} x {}", m, n);
  if (kind == "attention") return format("requests={} keys={} kv_heads={} head_size={}", m, n, batch, k);
  return format("{}M={} N={} K={}", batch == 1 ? "" : format("batch={} ", batch), m, n, k);
}

}  // namespace fusemm::compiler
