#include "backends/cublaslt/menu.h"

#include <algorithm>
#include <cmath>

#include "cuda/library.h"
#include "plan/algebra.h"
#include "support/text.h"

namespace fusemm::cublaslt {
namespace {

using ir::Op;
using plan::Bounded;
using plan::Monomial;
using plan::Polynomial;
using plan::Value;
using plan::ValueId;

constexpr std::size_t kMostValues = 64;            // Matching takes cubic time, and the whole menu has half as many.
constexpr double kGeluSlope = 0.7978845608028654;  // sqrt(2 / pi)
constexpr double kGeluCubic = 0.044715;

/// Whether a polynomial has exactly these terms, with coefficients within a relative tolerance.
bool has_terms(const Polynomial& polynomial, const Polynomial& terms, double tolerance) {
  return std::ranges::is_permutation(polynomial, terms, [&](const Monomial& left, const Monomial& right) {
    return left.factors == right.factors && std::abs(left.coefficient / right.coefficient - 1) <= tolerance;
  });
}

Menu with(Activation activation, Menu menu) {
  menu.activation = activation;
  return menu;
}

class Matcher {
 public:
  explicit Matcher(const plan::Matmul& matmul)
      : matmul_(matmul),
        epilogue_(matmul.epilogue),
        arithmetic_(matmul.accumulator == DType::F64 ? DType::F64 : DType::F32) {}

  Menu match() const {
    if (epilogue_.values.size() > kMostValues)
      fail("the epilogue is far longer than cuBLASLt's scale, bias and activation");
    const auto [result, amax] = sort_stores();
    const ValueId stored = plan::stored_value(epilogue_, *result);
    const DType dtype = result->access.dtype;
    if (amax != nullptr && !ir::is_fp8(dtype)) fail("cuBLASLt gives a maximum only beside an FP8 result");
    if (ir::is_integer(dtype) && at(stored).kind != Value::Kind::Accumulator) {
      fail("cuBLASLt gives an integer result only as the bare s32 sum, with no epilogue");
    }
    Menu menu = ir::is_fp8(dtype) ? match_requantized(stored, dtype, amax) : match_activated(stored);
    menu.result = result->access;
    return menu;
  }

 private:
  const Value& at(ValueId id) const { return epilogue_.values[id]; }
  ValueId operand(ValueId id, int index) const { return plan::without_widening(epilogue_, at(id).operands[index]); }
  Polynomial expand(ValueId id, std::optional<ValueId> variable = {}) const {
    return plan::expand(epilogue_, id, arithmetic_, variable);
  }
  bool is_load(ValueId id) const { return at(id).kind == Value::Kind::Load && at(id).operands.empty(); }

  bool is_sum(ValueId id) const {
    const bool converts_integers =
        plan::is_op(at(id), Op::Convert) && at(id).dtype == DType::F32 && matmul_.accumulator == DType::S32;
    return at(converts_integers ? operand(id, 0) : id).kind == Value::Kind::Accumulator;
  }

  bool covers_all(plan::Axes axes) const {
    return std::ranges::all_of(plan::kAxes,
                               [&](plan::Axis axis) { return (axes & bit(axis)) != 0 || matmul_.extent()[axis] == 1; });
  }

  /// The result's store and the maximum's, if there is one.
  std::pair<const plan::Store*, const plan::Store*> sort_stores() const {
    const plan::Store* result = nullptr;
    const plan::Store* amax = nullptr;
    for (const plan::Store& store : epilogue_.stores) {
      const bool is_amax = plan::stored_maximum(epilogue_, store).has_value();
      if (!is_amax && !covers_all(store.axes)) fail("cuBLASLt's only reduction is the maximum of absolute values");
      const plan::Store*& slot = is_amax ? amax : result;
      if (slot != nullptr)
        fail("the step has {} results, and cuBLASLt writes one matrix and one maximum", epilogue_.stores.size());
      slot = &store;
    }
    if (result == nullptr) fail("cuBLASLt gives a maximum only beside an FP8 result");
    return {result, amax};
  }

  /// The value whose absolute maximum the store takes.
  ValueId amax_operand(const plan::Store& store) const {
    const ValueId reduction = *plan::stored_maximum(epilogue_, store);
    if (!covers_all(at(reduction).axes))
      fail("cuBLASLt's maximum is over the whole result, not per row, column or batch");
    if (store.access.dtype != DType::F32) fail("cuBLASLt's maximum is f32, not {}", name_of(store.access.dtype));
    const ValueId reduced = operand(reduction, 0);
    return plan::is_op(at(reduced), Op::Abs) ? operand(reduced, 0) : reduced;
  }

  /// Looks through the clamps that saturation at `limit` makes needless.
  Bounded without_saturation(ValueId id, double limit) const {
    Bounded all{.operand = id};
    while (const std::optional<Bounded> next = plan::bounded_of(epilogue_, all.operand)) {
      if (next->low > -limit || next->high < limit) break;
      all = {next->operand, std::max(all.low, next->low), std::min(all.high, next->high)};
    }
    return all;
  }

  Menu match_requantized(ValueId stored, DType dtype, const plan::Store* amax) const {
    const double limit = ir::largest(dtype);
    const Bounded clamped = without_saturation(stored, limit);
    if (const auto relu = plan::bounded_of(epilogue_, clamped.operand);
        relu && relu->low == 0 && relu->high == limit && amax == nullptr) {
      return with(Activation::Relu, match_linear(relu->operand));
    }
    Menu menu = amax != nullptr ? match_measured(clamped.operand, *amax) : match_any_scaled(clamped.operand);
    const bool is_positive = menu.activation == Activation::Relu && !menu.result_scale && menu.result_factor > 0;
    if (clamped.high != limit || (clamped.low != -limit && !is_positive)) {
      fail("cuBLASLt saturates an {} result, so the graph must clamp it to [-{}, {}]", name_of(dtype), limit, limit);
    }
    return menu;
  }

  Menu match_measured(ValueId scaled, const plan::Store& amax) const {
    std::optional<Menu> menu = match_scaled(scaled, amax_operand(amax));
    if (!menu) {
      for (ValueId id = 0; id <= scaled; ++id) reject_division(id);
      fail("cuBLASLt takes its maximum after the activation, and then only multiplies by one scalar");
    }
    menu->amax = amax.access;
    return *menu;
  }

  /// With no maximum to mark where the result's scale begins, tries each place. The innermost has the best reason.
  Menu match_any_scaled(ValueId scaled) const {
    std::string reason;
    for (ValueId activated = scaled; activated >= 0; --activated) {
      std::optional<Menu> menu;
      reason = cuda::failure_of([&] { menu = match_scaled(scaled, activated); }).value_or(reason);
      if (menu) return *menu;
    }
    throw Error(reason);
  }

  /// Nothing unless `scaled` is `activated` times one scalar at most.
  std::optional<Menu> match_scaled(ValueId scaled, ValueId activated) const {
    const Polynomial polynomial = expand(scaled, activated);
    if (polynomial.size() != 1 || is_load(activated)) return std::nullopt;
    auto [factor, scales] = polynomial[0];
    if (std::erase(scales, activated) != 1 || scales.size() > 1) return std::nullopt;
    if (!scales.empty() && (factor != 1 || !is_load(scales[0]) || at(scales[0]).access.axes() != 0))
      return std::nullopt;

    Menu menu = match_activated(activated);
    menu.result_factor = checked(factor);
    if (!scales.empty()) menu.result_scale = at(scales[0]).access;
    return menu;
  }

  Menu match_activated(ValueId id) const {
    if (const std::optional<ValueId> x = relu_operand(id)) return with(Activation::Relu, match_linear(*x));
    if (const std::optional<ValueId> x = gelu_operand(id)) return with(Activation::Gelu, match_linear(*x));
    return match_linear(id);
  }

  std::optional<ValueId> relu_operand(ValueId id) const {
    const std::optional<Bounded> bounded = plan::bounded_of(epilogue_, id);
    if (!bounded || bounded->low != 0 || bounded->high != Bounded().high) return std::nullopt;
    // Rounding to a 16-bit result gives the same before a ReLU as after it.
    const Value& x = at(bounded->operand);
    const bool rounds_early =
        plan::is_op(x, Op::Convert) && ir::is_half(x.dtype) && x.dtype == epilogue_.stores[0].access.dtype;
    return rounds_early ? operand(bounded->operand, 0) : bounded->operand;
  }

  /// The x for which the value is x / 2 * (1 + tanh(slope * (x + cubic * x^3))).
  std::optional<ValueId> gelu_operand(ValueId id) const {
    // A 16-bit graph rounds the two constants. Only where the result is as coarse may the exact ones stand in.
    const auto is_narrow = [](const plan::Store& store) { return bits_of(store.access.dtype) <= 16; };
    const double tolerance = std::ranges::any_of(epilogue_.stores, is_narrow) ? 1.0 / 256 : 1e-5;
    for (ValueId tanh = 0; tanh < id; ++tanh) {
      if (!plan::is_op(at(tanh), Op::Tanh) || at(tanh).dtype != arithmetic_) continue;
      for (ValueId x = 0; x < tanh; ++x) {
        if (has_terms(expand(operand(tanh, 0), x), {{kGeluSlope, {x}}, {kGeluSlope * kGeluCubic, {x, x, x}}},
                      tolerance) &&
            has_terms(expand(id, x), {{0.5, {x}}, {0.5, {x, tanh}}}, 0)) {
          return x;
        }
      }
    }
    return std::nullopt;
  }

  Menu match_linear(ValueId id) const {
    Menu menu;
    int uses = 0;
    for (Monomial& term : expand(id)) {
      const auto found = std::erase_if(term.factors, [&](ValueId factor) { return is_sum(factor); });
      uses += static_cast<int>(found);
      std::vector<plan::Access> loads;
      for (const ValueId factor : term.factors) loads.push_back(load_of(factor));
      if (found != 0) {
        menu.alpha = checked(term.coefficient);
        menu.scales = loads;
      } else if (loads.size() == 1) {
        menu.addends.push_back({checked(term.coefficient), loads[0]});
      } else {
        fail("cuBLASLt cannot add a constant or a product of tensors; pass the bias as one tensor");
      }
    }
    if (uses != 1) fail("the epilogue uses the matmul {} times, and cuBLASLt uses it once", uses);
    return menu;
  }

  /// A zero would make cuBLASLt skip the operand, and any NaN in it.
  double checked(double coefficient) const {
    if (arithmetic_ == DType::F64 ? std::isnormal(coefficient) : std::isnormal(static_cast<float>(coefficient)))
      return coefficient;
    fail("cuBLASLt cannot take the constant factor {}", coefficient);
  }

  void reject_division(ValueId id) const {
    if (plan::is_op(at(id), Op::Divide) && !plan::constant_of(epilogue_, operand(id, 1))) {
      fail("the epilogue divides by a tensor, and cuBLASLt only multiplies; pass the reciprocal");
    }
  }

  const plan::Access& load_of(ValueId id) const {
    const Value& value = at(id);
    if (is_load(id)) return value.access;
    reject_division(id);
    if (value.kind == Value::Kind::Reduce) fail("cuBLASLt cannot compute with a reduction of its result");
    if (value.kind != Value::Kind::Pointwise) fail("cuBLASLt cannot compute with indices");
    if (value.op == Op::Convert && is_load(operand(id, 0))) {
      fail("the graph converts a scale or a bias from {} to {}, which cuBLASLt cannot",
           name_of(at(operand(id, 0)).dtype), name_of(value.dtype));
    }
    if (value.op == Op::Convert || value.dtype != arithmetic_) {
      fail("the epilogue computes in {} on the way, and cuBLASLt computes in {} alone", name_of(value.dtype),
           name_of(arithmetic_));
    }
    fail("cuBLASLt has no place for the epilogue's '{}': it scales, adds, then applies ReLU or tanh GELU last",
         name_of(value.op));
  }

  const plan::Matmul& matmul_;
  const plan::Expression& epilogue_;
  DType arithmetic_;
};

}  // namespace

Menu match_menu(const plan::Matmul& matmul) { return Matcher(matmul).match(); }

}  // namespace fusemm::cublaslt
