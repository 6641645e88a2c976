#include "ir/dtype.h"

#include <array>
#include <functional>
#include <numeric>

#include "support/text.h"

namespace fusemm {
namespace {

struct Traits {
  std::string_view name;
  int bits;
};

// In the order of DType.
constexpr auto kTraits = std::to_array<Traits>({
    {"pred", 8},
    {"s4", 4},
    {"u4", 4},
    {"s8", 8},
    {"u8", 8},
    {"s32", 32},
    {"s64", 64},
    {"f8e4m3fn", 8},
    {"f8e5m2", 8},
    {"f16", 16},
    {"bf16", 16},
    {"f32", 32},
    {"f64", 64},
});

}  // namespace

std::string_view name_of(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)).name; }

int bits_of(DType dtype) { return kTraits.at(static_cast<std::size_t>(dtype)).bits; }

int64_t TensorType::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::string to_string(const TensorType& type) { return format("{}[{}]", name_of(type.dtype), join(type.shape, ",")); }

std::optional<DType> ir::dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace fusemm
