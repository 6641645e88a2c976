// Of fusemm/ops.h: activations, matmuls and norms. Of fusemm/experts.h: the matmuls.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "fusemm/experts.h"
#include "ir/graph.h"
#include "ir/layout.h"
#include "ir/public.h"
#include "support/text.h"

namespace fusemm {
namespace {

Value widened(std::string_view caller, const Value& x) {
  if (!ir::is_float(x.dtype())) fail("{}({}): takes only floats", caller, to_string(x.type()));
  return convert(x, ir::promote(x.dtype(), DType::F32));
}

DType matmul_type(const Value& a, const Value& b, std::optional<DType> named) {
  const DType wider = ir::promote(a.dtype(), b.dtype());
  if (ir::is_narrow_float(wider)) return named.value_or(DType::BF16);
  return named.value_or(ir::promote(wider, DType::S32));
}

[[noreturn]] void refuse_matmul(std::string_view caller, const Value& a, const Value& b, std::string_view cause) {
  fail("{}({}, {}): {}", caller, to_string(a.type()), to_string(b.type()), cause);
}

void check_matrices(std::string_view caller, int64_t rank, const Value& a, const Value& b,
                    const MatmulOptions& options) {
  if (a.rank() != rank || b.rank() != rank) refuse_matmul(caller, a, b, format("both must have {} dimensions", rank));
  const int64_t a_k = a.shape()[rank - (options.transpose_a ? 2 : 1)];
  const int64_t b_k = b.shape()[rank - (options.transpose_b ? 1 : 2)];
  if (a_k != b_k) {
    refuse_matmul(caller, a, b,
                  format("K is {} in a, taken as {}, but {} in b, taken as {}", a_k,
                         options.transpose_a ? "[K,M]" : "[M,K]", b_k, options.transpose_b ? "[N,K]" : "[K,N]"));
  }
}

Value multiply_matrices(const Value& a, const Value& b, const MatmulOptions& options) {
  const Axes batch = ir::all_dimensions(a.rank() - 2);
  return dot_general(a, b,
                     {.lhs_batch = batch,
                      .rhs_batch = batch,
                      .lhs_contracting = {options.transpose_a ? -2 : -1},
                      .rhs_contracting = {options.transpose_b ? -1 : -2},
                      .result_type = matmul_type(a, b, options.result_type),
                      .precision = options.precision});
}

// A matmul, its bias and its activation. `spread` makes the bias broadcast against the matmul.
Value layer(std::string_view caller, const std::vector<Value>& operands, ir::DotAttributes dot,
            const DenseOptions& options, const std::function<Value(const Value&)>& spread) {
  const Value& weight = operands[1];
  const auto refuse = [&](std::string_view cause) { refuse_matmul(caller, operands[0], weight, cause); };
  const DType result = matmul_type(operands[0], weight, options.result_type);
  const std::optional<Value>& bias = options.bias;
  if (const Shape channels(weight.shape().begin(), weight.shape().end() - 1); bias && bias->shape() != channels) {
    refuse(format("the bias is {}, but must have shape [{}]", to_string(bias->type()), join(channels, ",")));
  }
  if (bias && ir::is_float(bias->dtype()) && !ir::is_float(result)) {
    refuse(format("a bias of {} needs a float result type, not {}", name_of(bias->dtype()), name_of(result)));
  }
  const bool has_epilogue = bias || options.activation != Activation::None;
  const DType accumulator = has_epilogue ? ir::promote(result, ir::is_float(result) ? DType::F32 : DType::S32) : result;
  dot.precision = options.precision;
  Value y = ir::emit(ir::Op::Dot, operands, dot, {accumulator, {}});
  if (bias) y = y + convert(spread(*bias), accumulator);
  return convert(activate(y, options.activation), result);
}

}  // namespace

Value relu(const Value& x) { return maximum(x, 0); }

Value gelu(const Value& x) {
  const Value wide = widened("gelu", x);
  // 1 + erf would cancel for negative x.
  return convert(0.5 * wide * erfc(wide * (-1 / std::numbers::sqrt2)), x.dtype());
}

Value gelu_tanh(const Value& x) {
  const Value wide = widened("gelu_tanh", x);
  const Value cubic = wide + wide * wide * wide * 0.044715;
  return convert(wide * ((tanh(cubic * std::sqrt(2 / std::numbers::pi)) + 1) * 0.5), x.dtype());
}

Value silu(const Value& x) {
  const Value wide = widened("silu", x);
  return convert(wide * logistic(wide), x.dtype());
}

Value activate(const Value& x, Activation activation) {
  switch (activation) {
    case Activation::None: return x;
    case Activation::Relu: return relu(x);
    case Activation::Gelu: return gelu(x);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::Silu: return silu(x);
    case Activation::ReluSquared: return relu(x) * relu(x);
  }
  fail("activate: unknown activation {}", static_cast<int>(activation));
}

Value glu(const Value& gate, const Value& up, Activation activation, const GluConstants& constants) {
  const auto& [limit, alpha, beta] = constants;
  if (alpha != 1 && activation != Activation::Silu) fail("glu: alpha is {}, but only SiLU takes one", alpha);
  if (limit && !(*limit > 0)) fail("glu: the limit is {}, but must be positive", *limit);
  Value left = widened("glu", gate), right = widened("glu", up);
  if (limit) {
    left = minimum(left, *limit);
    right = clamp(right, -*limit, *limit);
  }
  left = alpha == 1 ? activate(left, activation) : left * logistic(left * alpha);
  return convert(left * (beta == 0 ? right : right + beta), gate.dtype());
}

Value glu(const Value& x, Activation activation, const GluOptions& options) {
  if (x.rank() < 1 || x.shape().back() % 2 != 0) {
    fail("glu({}): expected a shape [...,2I], with gate and up along its last dimension", to_string(x.type()));
  }
  const Value wide = widened("glu", x);
  const int64_t width = x.shape().back() / 2;
  const auto half = [&](int64_t which) {
    Shape start(x.rank(), 0), limit = x.shape(), step(x.rank(), 1);
    start.back() = which * (options.interleaved ? std::min<int64_t>(width, 1) : width);
    limit.back() = options.interleaved ? 2 * width : (which + 1) * width;
    step.back() = options.interleaved ? 2 : 1;
    return slice(wide, start, limit, step);
  };
  const Value gate = half(0);
  return convert(glu(gate, half(1), activation, options.constants), x.dtype());
}

Value dense(const Value& x, const Value& weight, const DenseOptions& options) {
  if (x.rank() < 1 || weight.rank() != 2 || x.shape().back() != weight.shape()[1]) {
    refuse_matmul("dense", x, weight, "x must be [...,K] and the weight [N,K], with the same K");
  }
  const ir::DotAttributes dot{.lhs_contracting = {x.rank() - 1}, .rhs_contracting = {1}};
  return layer("dense", {x, weight}, dot, options, std::identity());
}

Value grouped_dense(const Value& x, const Value& weights, const Value& counts, const DenseOptions& options) {
  if (x.rank() != 2 || weights.rank() != 3 || x.shape()[1] != weights.shape()[2]) {
    refuse_matmul("grouped_dense", x, weights, "x must be [M,K] and the weights [G,N,K], with the same K");
  }
  const ir::DotAttributes dot{
      .lhs_contracting = {1}, .rhs_batch = {0}, .rhs_contracting = {2}, .grouped = ir::Grouped::Contiguous};
  return layer("grouped_dense", {x, weights, ir::narrowed_counts(counts)}, dot, options,
               [&](const Value& bias) { return take(bias, expert_of_rows(counts, x.shape()[0]), 0); });
}

Value masked_dense(const Value& x, const Value& weights, const Value& counts, const DenseOptions& options) {
  if (x.rank() != 3 || weights.rank() != 3 || x.shape()[0] != weights.shape()[0] ||
      x.shape()[2] != weights.shape()[2]) {
    refuse_matmul("masked_dense", x, weights, "x must be [G,M,K] and the weights [G,N,K], with the same G and K");
  }
  const ir::DotAttributes dot{.lhs_batch = {0},
                              .lhs_contracting = {2},
                              .rhs_batch = {0},
                              .rhs_contracting = {2},
                              .grouped = ir::Grouped::Masked};
  return layer("masked_dense", {x, weights, ir::narrowed_counts(counts)}, dot, options,
               [](const Value& bias) { return reshape(bias, {bias.shape()[0], 1, bias.shape()[1]}); });
}

Value expert_of_rows(const Value& counts, int64_t rows) {
  return ir::emit(ir::Op::RowGroups, {ir::narrowed_counts(counts)}, {}, {DType::S32, {rows}});
}

Value ir::narrowed_counts(const Value& counts) {
  if (!is_integer(counts.dtype())) fail("the counts of rows are {}, but must be integers", to_string(counts.type()));
  return convert(holds(DType::S32, counts.dtype()) ? counts : clamp(counts, 0, INT32_MAX), DType::S32);
}

Value matmul(const Value& a, const Value& b, const MatmulOptions& options) {
  check_matrices("matmul", 2, a, b, options);
  return multiply_matrices(a, b, options);
}

Value batch_matmul(const Value& a, const Value& b, const MatmulOptions& options) {
  check_matrices("batch_matmul", 3, a, b, options);
  const int64_t batch = a.shape()[0] == 1 ? b.shape()[0] : a.shape()[0];
  if (b.shape()[0] != 1 && b.shape()[0] != batch)
    refuse_matmul("batch_matmul", a, b, "the batches must be equal, or one of them 1");
  const auto over_batch = [&](const Value& x) { return broadcast_to(x, {batch, x.shape()[1], x.shape()[2]}); };
  const Value every_a = over_batch(a);
  return multiply_matrices(every_a, over_batch(b), options);
}

Value amax(const Value& x) { return amax(x, ir::all_dimensions(x.rank())); }

Value amax(const Value& x, const Axes& axes, bool keep_axes) {
  return ir::reduce(ir::Op::Maximum, abs(x), ir::value_like(x, std::max(ir::lowest(x.dtype()), 0.0)), axes, keep_axes);
}

Value softmax(const Value& x, int64_t axis) {
  const Value wide = widened("softmax", x);
  const Value weights = exp(wide - reduce_max(wide, {axis}, true));
  return convert(weights / reduce_sum(weights, {axis}, true), x.dtype());
}

Value rms_norm(const Value& x, const std::optional<Value>& weight, double epsilon) {
  if (x.rank() < 1) fail("rms_norm({}): needs at least one dimension", to_string(x.type()));
  const int64_t width = x.shape().back();
  if (weight && weight->shape() != Shape{width}) {
    fail("rms_norm({}): the weight is {}, but must have shape [{}]", to_string(x.type()), to_string(weight->type()),
         width);
  }
  const Value wide = widened("rms_norm", x);
  const Value normal = wide * rsqrt(reduce_sum(wide * wide, {-1}, true) / static_cast<double>(width) + epsilon);
  return convert(weight ? normal * convert(*weight, wide.dtype()) : normal, x.dtype());
}

}  // namespace fusemm
