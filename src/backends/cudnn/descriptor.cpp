#include "backends/cudnn/descriptor.h"

#ifdef FUSEMM_HAS_CUDNN

#include <algorithm>

#include "support/text.h"

namespace fusemm::cudnn {
namespace {

using ir::Op;

Api load_api() {
  const cuda::Library library({cuda::kCudnnFile});
  const std::size_t version = library.symbol<decltype(&cudnnGetVersion)>("cudnnGetVersion")();
  if (version < 91100)
    fail("{} is cuDNN {}.{}, and fusemm needs 9.11 or later", library.path(), version / 10000, version / 100 % 100);
  return {library};
}

std::vector<cudnnBackendDescriptor_t> handles_of(const std::vector<Descriptor>& descriptors) {
  std::vector<cudnnBackendDescriptor_t> handles(descriptors.size());
  std::ranges::transform(descriptors, handles.begin(), &Descriptor::get);
  return handles;
}

cudnnDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::Pred: return CUDNN_DATA_BOOLEAN;
    case DType::S4: return CUDNN_DATA_INT4;
    case DType::S8: return CUDNN_DATA_INT8;
    case DType::U8: return CUDNN_DATA_UINT8;
    case DType::S32: return CUDNN_DATA_INT32;
    case DType::E4M3: return CUDNN_DATA_FP8_E4M3;
    case DType::E5M2: return CUDNN_DATA_FP8_E5M2;
    case DType::F16: return CUDNN_DATA_HALF;
    case DType::BF16: return CUDNN_DATA_BFLOAT16;
    case DType::F32: return CUDNN_DATA_FLOAT;
    default: fail("cuDNN's fusions have no {}", name_of(dtype));
  }
}

cudnnPointwiseMode_t mode_of(Op op) {
  switch (op) {
    case Op::Convert: return CUDNN_POINTWISE_IDENTITY;
    case Op::Abs: return CUDNN_POINTWISE_ABS;
    case Op::Negate: return CUDNN_POINTWISE_NEG;
    case Op::Not: return CUDNN_POINTWISE_LOGICAL_NOT;
    case Op::Floor: return CUDNN_POINTWISE_FLOOR;
    case Op::Ceil: return CUDNN_POINTWISE_CEIL;
    case Op::Exp: return CUDNN_POINTWISE_EXP;
    case Op::Log: return CUDNN_POINTWISE_LOG;
    case Op::Logistic: return CUDNN_POINTWISE_SIGMOID_FWD;
    case Op::Tanh: return CUDNN_POINTWISE_TANH_FWD;
    case Op::Erf: return CUDNN_POINTWISE_ERF;
    case Op::Sqrt: return CUDNN_POINTWISE_SQRT;
    case Op::Rsqrt: return CUDNN_POINTWISE_RSQRT;
    case Op::Sin: return CUDNN_POINTWISE_SIN;
    case Op::Cos: return CUDNN_POINTWISE_COS;
    case Op::Tan: return CUDNN_POINTWISE_TAN;
    case Op::Add: return CUDNN_POINTWISE_ADD;
    case Op::Subtract: return CUDNN_POINTWISE_SUB;
    case Op::Multiply: return CUDNN_POINTWISE_MUL;
    case Op::Divide: return CUDNN_POINTWISE_DIV;
    case Op::Power: return CUDNN_POINTWISE_POW;
    case Op::Maximum: return CUDNN_POINTWISE_MAX;
    case Op::Minimum: return CUDNN_POINTWISE_MIN;
    case Op::And: return CUDNN_POINTWISE_LOGICAL_AND;
    case Op::Or: return CUDNN_POINTWISE_LOGICAL_OR;
    case Op::Equal: return CUDNN_POINTWISE_CMP_EQ;
    case Op::NotEqual: return CUDNN_POINTWISE_CMP_NEQ;
    case Op::Less: return CUDNN_POINTWISE_CMP_LT;
    case Op::LessEqual: return CUDNN_POINTWISE_CMP_LE;
    case Op::Greater: return CUDNN_POINTWISE_CMP_GT;
    case Op::GreaterEqual: return CUDNN_POINTWISE_CMP_GE;
    case Op::Select: return CUDNN_POINTWISE_BINARY_SELECT;
    default: fail("cuDNN has no '{}'", name_of(op));
  }
}

Descriptor describe_tensor(const GraphTensor& tensor, int64_t id) {
  const int64_t alignment = tensor.address ? std::min<int64_t>(tensor.address->alignment, 16) : 16;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type_of(tensor.dtype))
      .set_all(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, tensor.extent)
      .set_all(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, tensor.strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, alignment)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, tensor.is_virtual())
      .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, tensor.constant.has_value())
      .finalize("describing a tensor");
}

/// An operation, not yet finalized, with the node's inputs and its output under these attributes.
Descriptor connect(cudnnBackendDescriptorType_t type, const Node& node, const std::vector<Descriptor>& tensors,
                   const std::vector<Descriptor::Attribute>& inputs, Descriptor::Attribute output) {
  Descriptor operation(type);
  for (std::size_t i = 0; i < node.inputs.size(); ++i) operation.refer(inputs[i], {tensors[node.inputs[i]]});
  return operation.refer(output, {tensors[node.output]});
}

Descriptor describe_matmul(const Graph& graph, const Node& node, const std::vector<Descriptor>& tensors) {
  const cudnnDataType_t float_sum = graph.fast_accumulation ? CUDNN_DATA_FAST_FLOAT_FOR_FP8 : CUDNN_DATA_FLOAT;
  const cudnnDataType_t sum = graph.tensors[node.inputs[0]].dtype == DType::S8 ? CUDNN_DATA_INT32 : float_sum;
  Descriptor settings(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
  settings.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, sum).finalize("describing the matmul");
  return connect(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, node, tensors,
                 {CUDNN_ATTR_OPERATION_MATMUL_ADESC, CUDNN_ATTR_OPERATION_MATMUL_BDESC},
                 CUDNN_ATTR_OPERATION_MATMUL_CDESC)
      .refer(CUDNN_ATTR_OPERATION_MATMUL_DESC, {settings})
      .finalize("describing the matmul");
}

Descriptor describe_pointwise(const Node& node, const std::vector<Descriptor>& tensors) {
  const bool is_logical = node.op == Op::And || node.op == Op::Or || node.op == Op::Not;
  const std::string action = format("describing '{}'", name_of(node.op));
  Descriptor settings(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  settings.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode_of(node.op))
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, is_logical ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT)
      .finalize(action);
  return connect(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, node, tensors,
                 {CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                  CUDNN_ATTR_OPERATION_POINTWISE_TDESC},
                 CUDNN_ATTR_OPERATION_POINTWISE_YDESC)
      .refer(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {settings})
      .finalize(action);
}

Descriptor describe_dequantize(const Graph& graph, const Node& node, const std::vector<Descriptor>& tensors) {
  // Unless told that a scale may be negative, cuDNN drops its sign. The attribute goes by number for older headers.
  constexpr auto kNegativeScales = static_cast<Descriptor::Attribute>(2605);
  if (api().cudnnGetVersion() < 91400) fail("cuDNN before 9.14 drops the sign of a group's scale");
  // cuDNN multiplies in f16, which is faster, or in f32, but not in bf16.
  const bool is_f16 =
      graph.tensors[node.output].dtype == DType::F16 && graph.tensors[node.inputs[1]].dtype == DType::F16;
  return connect(CUDNN_BACKEND_OPERATION_BLOCK_SCALE_DEQUANTIZE_DESCRIPTOR, node, tensors,
                 {CUDNN_ATTR_OPERATION_BLOCK_SCALE_DEQUANTIZE_XDESC,
                  CUDNN_ATTR_OPERATION_BLOCK_SCALE_DEQUANTIZE_SCALE_DESC},
                 CUDNN_ATTR_OPERATION_BLOCK_SCALE_DEQUANTIZE_YDESC)
      .set(CUDNN_ATTR_OPERATION_BLOCK_SCALE_DEQUANTIZE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
           is_f16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT)
      .set_all(CUDNN_ATTR_OPERATION_BLOCK_SCALE_DEQUANTIZE_BLOCK_SIZE, CUDNN_TYPE_INT32, node.block)
      .set(kNegativeScales, CUDNN_TYPE_BOOLEAN, true)
      .finalize("describing the group scales");
}

}  // namespace

const Api& api() { return cuda::load_once<load_api>(); }

std::string last_error() {
  std::array<char, 512> buffer{};
  api().cudnnGetLastErrorString(buffer.data(), buffer.size() - 1);
  std::string text = buffer.data();
  std::ranges::replace(text, '\n', ' ');
  return text;
}

void check(cudnnStatus_t status, std::string_view action) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  const std::string detail = last_error();
  fail("cuDNN failed at {}: {} ({})", action, api().cudnnGetErrorString(status), detail);
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t handle = nullptr;
  check(api().cudnnBackendCreateDescriptor(type, &handle), "making a descriptor");
  handle_ = {handle, api().cudnnBackendDestroyDescriptor};
}

Descriptor& Descriptor::set_bytes(Attribute attribute, Type type, int64_t count, const void* values) {
  const cudnnStatus_t status = api().cudnnBackendSetAttribute(get(), attribute, type, count, values);
  if (status != CUDNN_STATUS_SUCCESS) check(status, format("setting attribute {}", static_cast<int>(attribute)));
  return *this;
}

Descriptor& Descriptor::refer(Attribute attribute, const std::vector<Descriptor>& others) {
  referred_.insert(referred_.end(), others.begin(), others.end());
  return set_all(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles_of(others));
}

Descriptor& Descriptor::finalize(std::string_view action) {
  check(api().cudnnBackendFinalize(get()), action);
  return *this;
}

int64_t Descriptor::read(Attribute attribute, Type type, int64_t most, void* values) const {
  int64_t count = 0;
  check(api().cudnnBackendGetAttribute(get(), attribute, type, most, &count, values),
        format("reading attribute {}", static_cast<int>(attribute)));
  return most == 0 ? count : std::min(count, most);
}

std::vector<Descriptor> Descriptor::children(Attribute attribute, cudnnBackendDescriptorType_t type,
                                             int64_t most) const {
  std::vector<Descriptor> found;
  if (most == 0) return found;
  for (int64_t i = 0; i < most; ++i) found.emplace_back(type).referred_ = {*this};
  const int64_t count =
      read(attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, static_cast<void*>(handles_of(found).data()));
  found.erase(found.begin() + count, found.end());
  return found;
}

std::vector<Descriptor> describe_operations(const Graph& graph) {
  std::vector<Descriptor> tensors;
  for (const GraphTensor& tensor : graph.tensors) tensors.push_back(describe_tensor(tensor, std::ssize(tensors) + 1));
  std::vector<Descriptor> operations;
  for (const Node& node : graph.nodes) {
    switch (node.kind) {
      case Node::Kind::Matmul: operations.push_back(describe_matmul(graph, node, tensors)); break;
      case Node::Kind::Pointwise: operations.push_back(describe_pointwise(node, tensors)); break;
      case Node::Kind::Dequantize: operations.push_back(describe_dequantize(graph, node, tensors)); break;
    }
  }
  return operations;
}

}  // namespace fusemm::cudnn

#endif
