#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/op.h"
#include "plan/matrix.h"

namespace fusemm::cudnn {

using TensorId = int;

/// Over (batch, row, column), where an extent of 1 broadcasts. With neither an address nor a constant it is virtual:
/// it exists only inside the kernel.
struct GraphTensor {
  DType dtype = DType::F32;
  plan::Point extent{1, 1, 1};
  plan::Point strides{1, 1, 1};
  std::optional<plan::Address> address;
  std::optional<float> constant;

  bool is_virtual() const { return !address && !constant; }
};

struct Node {
  enum class Kind : std::uint8_t {
    Matmul,      ///< [batch, m, k] times [batch, k, n].
    Pointwise,   ///< `op`, in f32 or on predicates. Select takes its condition last.
    Dequantize,  ///< Data times one scale for each `block`.
  };

  Kind kind = Kind::Pointwise;
  ir::Op op = ir::Op::Convert;
  std::vector<TensorId> inputs;
  TensorId output = 0;
  std::array<std::int32_t, 2> block{1, 1};
};

/// A step in cuDNN's terms, as plain data. Nodes come in the order of their dependencies.
struct Graph {
  std::vector<GraphTensor> tensors;
  std::vector<Node> nodes;
  bool fast_accumulation = false;
};

/// Throws an Error that says what cuDNN cannot express, or would compute differently.
Graph make_graph(const plan::Request& request);

/// The nodes in order, such as "convert matmul add".
std::string describe(const Graph& graph);

}  // namespace fusemm::cudnn
