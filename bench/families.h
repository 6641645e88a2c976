#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fusemm/graph.h"
#include "support/integers.h"

namespace fusemm::bench {

/// Activations are [m, k], weights [n, k] and the result [m, n]. With groups, m is the mean of the rows of one.
struct Size {
  int64_t m = 1, n = 1, k = 1, groups = 1;

  int64_t rows() const { return groups * m; }
  auto operator<=>(const Size&) const = default;
};

/// What an input's rows run over, which tells how to sample it.
enum class Rows : std::uint8_t { None, Tokens, Channels };

/// A parameter of a family's graph, and the normal distribution of its data. Integers are uniform.
struct Input {
  std::string name;
  TensorType type;
  Rows rows = Rows::None;
  double mean = 0;
  double deviation = 1;
  bool constant = false;
  int64_t block = 1;           ///< How many channels share a row.
  std::vector<double> counts;  ///< Only in the input that deals the rows out to the groups, whose data this is.

  /// Whether it is [groups, rows, depth].
  bool has_experts() const { return type.shape.size() == 3; }
  bool operator==(const Input&) const = default;
};

/// The timed graph rounds as a model's would. The reference keeps every value in f32, but for the operands of products.
enum class Purpose : std::uint8_t { Timing, Reference };

/// How a family's cases are written.
enum class Form : std::uint8_t { MxNxK, GxMxNxK };

/// A computation at any size. Its outputs are the [rows, n] result, and then its amax if that result is E4M3.
struct Family {
  std::string_view name;
  std::vector<Input> (*inputs)(const Size& size);
  std::vector<Value> (*outputs)(std::span<const Value> inputs, Purpose purpose);
  double tolerance = 1e-2;  ///< A result with a larger relative error is wrong.
  Form form = Form::MxNxK;
  std::string_view sibling;  ///< The family whose cases it borrows from a suite that has none of its own.

  Graph graph(const Size& size, Purpose purpose = Purpose::Timing) const;
  Graph graph_of(std::span<const Input> parameters, Purpose purpose) const;
  std::vector<int> constants() const;
};

std::span<const Family> families();
/// Null if there is none.
const Family* family_named(std::string_view name);

}  // namespace fusemm::bench
