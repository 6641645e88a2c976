#pragma once

#include <string>
#include <vector>

#include "fusemm/ops.h"
#include "tests/support/reference.h"

// The parts of a decoder layer, as plain graphs.
namespace fusemm::layer_test {

/// The weights, and how the activations are rounded for them.
enum class Scheme : std::uint8_t { Half, Int4, Fp8Tokens, Fp8Blocks, Int4Fp8Tokens, Int8Tokens };
inline constexpr std::array kSchemes{Scheme::Half,      Scheme::Int4,          Scheme::Fp8Tokens,
                                     Scheme::Fp8Blocks, Scheme::Int4Fp8Tokens, Scheme::Int8Tokens};

enum class Rope : std::uint8_t { None, Halves, Interleaved };

struct Config {
  Scheme scheme = Scheme::Int4;
  DType dtype = DType::BF16;
  int64_t tokens = 5, hidden = 384, inner = 256;
  int64_t heads = 4, kv_heads = 1, head_size = 128;
  Rope rope = Rope::Halves;
  int64_t rotated = 0;  ///< The elements of a head that turn. 0 is all.
  bool has_head_norms = false;
  std::optional<DType> cache = DType::BF16;  ///< Without one, keys and values are results.
  double outlier = 1;                        ///< One element of each token's residual.
  bool is_only_planned = false;              ///< Large inputs take long to draw.

  std::string description() const;
};

/// Builds one graph from parts, with inputs that suit it.
class Layer {
 public:
  explicit Layer(const Config& config) : config_(config) {}

  Value tokens(int64_t width);
  Value residual();
  Value norm(const Value& x);
  /// In f32.
  Value project(const Value& x, int64_t columns);
  /// The residual stream, which becomes a result.
  Value add(const Value& x, const Value& residual);
  /// The query, the keys and the values. With a cache, the latter two are all of it, after the append.
  std::array<Value, 3> qkv(const Value& x);
  Value mlp(const Value& x);

  void output(const Value& value) { case_.graph.output(value); }
  test::Case finish(int steps) const;

 private:
  Value input(const TensorType& type, double low, double high, bool is_weight = false);
  Value rotate(const Value& x, const Value& cos, const Value& sin) const;

  Config config_;
  test::Case case_;
};

/// From the last layer's result to the query and the cache: one step.
test::Case attention_inputs(const Config& config);
/// From attention's result to the MLP's hidden values: two steps.
test::Case output_and_gate(const Config& config);
/// All of it: five steps.
test::Case whole_layer(const Config& config);

}  // namespace fusemm::layer_test
