#pragma once

#include "passes/rewrite/recognize/mask.h"

namespace fusemm::passes {

/// Elements, each with its factor.
using Terms = std::map<Place, double>;

/// exp(scores + shifts) at the keys of the mask, and 0 at the others.
struct Exponentials {
  Mask mask;
  Terms scores;
  Terms shifts;  ///< Each is the same for every key.
};

/// What the values are weighted with.
struct Weights {
  Exponentials exponentials;
  Factors factors;  ///< Each is the same for every key.
  bool is_normalized = false;
  std::optional<Terms> sink;  ///< One more logit, which has no value.
};

std::optional<Weights> weights_at(Tracer& tracer, const Place& place, int64_t keys);

/// Finds the division by the sum of the exponentials, among the factors or as a logarithm among the shifts, and the
/// share that a sink leaves, and takes them out. What is left is a softmax times the factors. False if neither is new.
bool take_normalizer(Tracer& tracer, Weights& weights);

}  // namespace fusemm::passes
