#include "passes/rewrite/recognize/residues.h"

#include <bit>

#include "passes/analysis/numbers.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Multiples = std::map<Affine, int64_t>;

void include(Multiples& sum, const Multiples& more, int64_t times) {
  for (const auto& [x, factor] : more) sum[x] += factor * times;
  std::erase_if(sum, [](const auto& term) { return term.second == 0; });
}

// Also with remainders as XLA has them, which take the sign of their dividend.
struct Expansion {
  Affine affine;
  Multiples residues, remainders;

  Expansion plus(const Expansion& other, int64_t times) const {
    Expansion sum{affine.plus(other.affine, times), residues, remainders};
    include(sum.residues, other.residues, times);
    include(sum.remainders, other.remainders, times);
    return sum;
  }
};

class Expander {
 public:
  Expander(Tracer& tracer, int64_t modulus) : tracer_(tracer), modulus_(modulus) {}

  Expansion expand(const Affine& value) {
    Expansion sum{{value.fixed}};
    for (const auto& [place, times] : value.terms) {
      // With larger factors, nested products might overflow.
      const bool is_plain = std::abs(times) == 1 || std::abs(times) == modulus_;
      const auto parts = is_plain && holds(tracer_.dtype_of(place), DType::S32) ? expand(place, times) : std::nullopt;
      sum = sum.plus(parts.value_or(Expansion{{.terms = {{place, times}}}}), 1);
    }
    return sum;
  }

 private:
  Affine operand(const Place& place, int which) { return affine_of(tracer_, tracer_.operand(place, which)); }
  bool is(const Place& place, Op op, int64_t right) {
    return tracer_.op_of(place) == op && operand(place, 1) == Affine{right};
  }

  // Of `times` the element.
  std::optional<Expansion> expand(const Place& place, int64_t times) {
    if (!ir::is_integer(tracer_.dtype_of(place))) return std::nullopt;
    if (is(place, Op::Remainder, modulus_)) return Expansion{.remainders = {{operand(place, 0), times}}};
    if (is(place, Op::And, modulus_ - 1) && std::has_single_bit<uint64_t>(modulus_)) {
      return Expansion{}.plus(residue(expand(operand(place, 0))), times);
    }
    if (is(place, Op::Divide, modulus_) && times % modulus_ == 0) {
      const Affine dividend = operand(place, 0);
      return Expansion{}.plus(expand(dividend).plus({.remainders = {{dividend, 1}}}, -1), times / modulus_);
    }
    const Op op = tracer_.op_of(place);
    if (op == Op::Select) return choice(tracer_.operand(place, 0), operand(place, 1), operand(place, 2), times);
    const bool is_flag = op == Op::Convert && tracer_.dtype_of(tracer_.operand(place, 0)) == DType::Pred;
    return is_flag ? choice(tracer_.operand(place, 0), {1}, {0}, times) : std::nullopt;
  }

  // For a margin g in [-m, m), (g mod m) - g is m where the condition fails, and 0 where it holds.
  std::optional<Expansion> choice(const Place& condition, const Affine& yes, const Affine& no, int64_t times) {
    const Affine step = Affine{}.plus(no, times).plus(yes, -times);
    if (!step.is_constant() || std::abs(step.fixed.base()) != modulus_) return std::nullopt;
    std::optional<Affine> margin = margin_of(tracer_, condition, true);
    if (!margin) margin = margin_of_rounding(tracer_.behind_views(condition));
    if (!margin) return std::nullopt;
    const Expansion g = expand(*margin);
    if (!is_within_a_turn(g)) return std::nullopt;
    return expand(Affine{}.plus(yes, times)).plus(residue(g).plus(g, -1), step.fixed.base() / modulus_);
  }

  // JAX says that the remainder r of x is negative as `r < 0 & r != 0`, or as `sign(x) != 1 & r != 0`.
  std::optional<Affine> margin_of_rounding(const Place& condition) {
    if (tracer_.op_of(condition) != Op::And) return std::nullopt;
    const auto source = [&](const Place& place, int which) {
      return tracer_.behind_views(tracer_.operand(place, which));
    };
    const auto is_unequal = [&](const Place& place, int64_t number) {
      return tracer_.op_of(place) == Op::NotEqual && ir::is_integer(tracer_.dtype_of(source(place, 0))) &&
             is(place, Op::NotEqual, number);
    };
    const Place sign = source(condition, 0), is_inexact = source(condition, 1);
    if (!is_unequal(is_inexact, 0) || !is(source(is_inexact, 0), Op::Remainder, modulus_)) return std::nullopt;
    const Affine margin = Affine{-1}.plus(operand(is_inexact, 0), -1);
    const bool tests_dividend = is_unequal(sign, 1) && tracer_.op_of(source(sign, 0)) == Op::Sign &&
                                operand(source(sign, 0), 0) == operand(source(is_inexact, 0), 0);
    return tests_dividend || margin_of(tracer_, sign, true) == margin ? std::optional(margin) : std::nullopt;
  }

  bool is_within_a_turn(const Expansion& value) const {
    int64_t least = value.affine.fixed.least(), most = value.affine.fixed.most();
    for (const auto& [x, times] : value.residues) (times < 0 ? least : most) += times * (modulus_ - 1);
    for (const auto& [x, times] : value.remainders) {
      least -= std::abs(times) * (modulus_ - 1);
      most += std::abs(times) * (modulus_ - 1);
    }
    return value.affine.terms.empty() && value.affine.fixed.is_known() && least >= -modulus_ && most < modulus_;
  }

  // What differs from the value by a multiple of the modulus, and does not wrap around.
  Affine unwrapped(const Expansion& value) {
    Affine sum = value.affine;
    for (const auto& [x, times] : value.residues) sum = sum.plus(x, times);
    for (const auto& [x, times] : value.remainders) sum = sum.plus(unwrapped(expand(x)), times);
    return sum;
  }

  // In one form, so that equal residues cancel: x mod m is m - 1 - (-1 - x) mod m.
  Expansion residue(const Expansion& value) {
    Affine x = unwrapped(value);
    const bool rises = !x.plus({Index::variable(kKey, modulus_)}, -1).varies_with_key();
    const bool is_mirrored = x.varies_with_key() ? rises : !x.terms.empty() && x.terms.begin()->second < 0;
    if (is_mirrored) x = Affine{-1}.plus(x, -1);
    x = x.plus(divide(x.fixed.base(), modulus_).quotient.base() * -modulus_);
    return {{is_mirrored ? modulus_ - 1 : 0}, {{x, is_mirrored ? -1 : 1}}};
  }

  Tracer& tracer_;
  int64_t modulus_;
};

}  // namespace

std::optional<Residues> residues_of(Tracer& tracer, const Affine& value, int64_t modulus) {
  const Expansion all = Expander(tracer, modulus).expand(value);
  return all.remainders.empty() ? std::optional(Residues{all.affine, all.residues}) : std::nullopt;
}

}  // namespace fusemm::passes
