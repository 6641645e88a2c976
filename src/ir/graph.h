#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "fusemm/tensor.h"
#include "fusemm/types.h"
#include "ir/attention_params.h"
#include "ir/dtype.h"
#include "ir/op.h"

namespace fusemm::ir {

using NodeId = int;
using Dims = std::vector<int64_t>;

struct ParameterAttributes {
  int index = 0;
  Layout layout;  ///< Its strides are always spelled out.
  bool operator==(const ParameterAttributes&) const = default;
};

struct ConstantAttributes {
  std::shared_ptr<const Tensor> value;
  bool operator==(const ConstantAttributes& other) const { return *value == *other.value; }
};

/// Of broadcast, transpose and reverse; the one dimension of iota, concatenate and gather.
struct DimensionAttributes {
  Dims dimensions;
  bool operator==(const DimensionAttributes&) const = default;
};

struct SliceAttributes {
  Dims start, limit, step;
  bool operator==(const SliceAttributes&) const = default;
};

/// The operands are the tensor and the scalar to pad with. `low` and `high` may be negative.
struct PadAttributes {
  Dims low, high, interior;
  bool operator==(const PadAttributes&) const = default;
};

/// How a matmul's third operand, a vector of counts, deals its rows out to the right operand's one batch dimension.
enum class Grouped : std::uint8_t {
  No,
  Contiguous,  ///< The left operand has no batch dimension. The groups take its rows in turn; those left over sum to 0.
  Masked,      ///< Each batch has its first rows. The others' results are unspecified.
};

/// The result's dimensions are the left operand's batch ones, then its free ones, then the right's free ones.
struct DotAttributes {
  Dims lhs_batch, lhs_contracting, rhs_batch, rhs_contracting;
  Precision precision = Precision::Precise;
  Grouped grouped = Grouped::No;
  bool operator==(const DotAttributes&) const = default;
};

/// The operands are the tensor and the scalar initial value.
struct ReduceAttributes {
  Dims dimensions;
  Op combiner = Op::Add;  ///< Add, Multiply, Maximum, Minimum, And, Or or Xor.
  bool operator==(const ReduceAttributes&) const = default;
};

/// ir/attention.h describes the operands.
struct AttentionAttributes {
  AttentionParams params;
  bool has_lengths = false, has_starts = false, has_page_table = false;
  int64_t packed_tokens = 0;  ///< Unless 0, there are query starts, and a request has at most this many tokens.
  int64_t score_factors = 0;
  bool operator==(const AttentionAttributes&) const = default;
};

/// Calls `visit(name, field)` for each field of AttentionAttributes, with the name that it has in HLO.
void for_each_attribute(auto& attention, const auto& visit) {
  auto& [params, has_lengths, has_starts, has_page_table, packed_tokens, score_factors] = attention;
  for_each_param(params, visit);
  visit("has_lengths", has_lengths);
  visit("has_starts", has_starts);
  visit("has_page_table", has_page_table);
  visit("packed_tokens", packed_tokens);
  visit("score_factors", score_factors);
}

using Attributes = std::variant<std::monostate, ParameterAttributes, ConstantAttributes, DimensionAttributes,
                                SliceAttributes, PadAttributes, DotAttributes, ReduceAttributes, AttentionAttributes>;

/// One instruction. The operands of a pointwise one all have its shape: every broadcast is explicit.
/// The dynamic slices take one scalar integer operand for each dimension, after their tensors.
/// A gather takes a tensor and indices into one of its dimensions, as `take` does.
/// A scatter takes a tensor, new rows, and their indices into its first dimension, as `scatter` does.
/// Top-k and route have one operand. Their shapes tell k, and the number of experts.
/// Row-groups takes counts. Within fusion it has a second operand, which spells out the same numbers.
struct Node {
  Op op = Op::Parameter;
  TensorType type;
  std::vector<NodeId> operands;
  Attributes attributes;
  std::string name;  ///< The user's name for it. Only ever shown; never trusted.

  template <class T>
  const T& get() const {
    return std::get<T>(attributes);
  }
  const Dims& dimensions() const { return get<DimensionAttributes>().dimensions; }
  const Tensor& literal() const { return *get<ConstantAttributes>().value; }
};

/// Grouped::No for all but a grouped matmul.
inline Grouped grouping_of(const Node& node) {
  return node.op == Op::Dot ? node.get<DotAttributes>().grouped : Grouped::No;
}

struct Result {
  NodeId node = 0;
  Layout layout;  ///< Its strides are always spelled out.
};

/// A flat program: no calls and no tuples, and operands come before their users.
class Graph {
 public:
  /// Verifies the node against its operands and appends it. A node without a name gets one.
  NodeId add(Node node);
  void add_result(NodeId node, Layout layout = {});
  void rename(NodeId id, std::string node_name) { nodes_[id].name = std::move(node_name); }
  /// Parameters may be added in any order; this refuses a gap in their indices.
  void verify_parameters() const;

  const Node& operator[](NodeId id) const { return nodes_[id]; }
  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }
  /// In the order of their indices.
  const std::vector<NodeId>& parameters() const { return parameters_; }
  const std::vector<Result>& results() const { return results_; }

  std::string name = "main";

 private:
  std::vector<Node> nodes_;
  std::vector<NodeId> parameters_;
  std::vector<Result> results_;
};

/// The type of a node that is about to join `graph`. Throws an Error if its operands and attributes do not fit.
/// What they leave open is taken from `node.type`: the element type of convert, bitcast, dot and attention; the
/// shape of broadcast, reshape, dynamic-slice, top-k and route; both for parameter and iota.
TensorType infer_type(const Graph& graph, const Node& node);

/// Sets the node's type by infer_type and adds it.
NodeId add_inferred(Graph& graph, Node node);

/// Fills `target` from `source`. `add(id, node, renamed)` gets each instruction with its operands renamed, and returns
/// what stands for it. `renamed` has those answers for the earlier ones.
void rebuild(const Graph& source, Graph& target, const auto& add) {
  target.name = source.name;
  std::vector<NodeId> renamed;
  for (NodeId id = 0; id < source.size(); ++id) {
    Node node = source[id];
    for (NodeId& operand : node.operands) operand = renamed[operand];
    renamed.push_back(add(id, std::move(node), renamed));
  }
  for (const Result& result : source.results()) target.add_result(renamed[result.node], result.layout);
}

inline constexpr NodeId kNoUser = -1, kOnlyResult = -2, kManyUsers = -3;

/// For each instruction whose only use is as an operand, its user; for the others, one of the above.
std::vector<NodeId> only_users(const Graph& graph);

/// HLO text that reads back as the same graph. Names are changed only to make them legal and unique.
std::string to_hlo(const Graph& graph);

}  // namespace fusemm::ir
