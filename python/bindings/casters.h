#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "fusemm/attention.h"
#include "fusemm/experts.h"
#include "fusemm/ops.h"
#include "fusemm/options.h"
#include "ir/dtype.h"

// Enumerations cross as their names.

namespace fusemm::python {

/// In the order of the enumerators.
template <class Enum>
inline constexpr std::nullptr_t kNames = nullptr;
template <>
inline constexpr std::array kNames<DType> = [] {
  std::array<const char*, ir::kTypes.size()> names{};
  std::ranges::transform(ir::kTypesByEnumerator, names.begin(), [](const auto& type) { return type.hlo.data(); });
  return names;
}();
template <>
inline constexpr std::array kNames<Precision>{"fast", "precise", "highest"};
template <>
inline constexpr std::array kNames<Activation>{"none", "relu", "gelu", "gelu_tanh", "silu", "relu2"};
template <>
inline constexpr std::array kNames<Scoring>{"softmax", "sigmoid"};
template <>
inline constexpr std::array kNames<CacheLayout>{"NHD", "HND"};
template <>
inline constexpr std::array kNames<Device>{"auto", "cpu", "cuda"};

/// What Python passes for a ValueOrNumber.
using Operand = std::variant<double, Value>;

inline ValueOrNumber operand(const Operand& given) {
  return std::visit([](const auto& content) { return ValueOrNumber(content); }, given);
}

}  // namespace fusemm::python

namespace nanobind::detail {

template <class Enum>
struct NameCaster {
  NB_TYPE_CASTER(Enum, const_name("str"))
  static constexpr const auto& kNames = fusemm::python::kNames<Enum>;

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    std::string_view name;
    if (!try_cast(source, name)) return false;
    const auto found = std::ranges::find(kNames, name);
    value = static_cast<Enum>(found - kNames.begin());
    return found != kNames.end();
  }

  static handle from_cpp(Enum given, rv_policy, cleanup_list*) noexcept {
    return PyUnicode_FromString(kNames[static_cast<std::size_t>(given)]);
  }
};

template <>
struct type_caster<fusemm::DType> : NameCaster<fusemm::DType> {};
template <>
struct type_caster<fusemm::Precision> : NameCaster<fusemm::Precision> {};
template <>
struct type_caster<fusemm::Activation> : NameCaster<fusemm::Activation> {};
template <>
struct type_caster<fusemm::Scoring> : NameCaster<fusemm::Scoring> {};
template <>
struct type_caster<fusemm::CacheLayout> : NameCaster<fusemm::CacheLayout> {};
template <>
struct type_caster<fusemm::Device> : NameCaster<fusemm::Device> {};

}  // namespace nanobind::detail
