#pragma once

#include "passes/rewrite/recognize/mask.h"

namespace fusemm::passes {

/// exp(gain * scores + shifts) at the keys of the mask, and 0 at the others.
struct Exponentials {
  Mask mask;
  std::optional<Place> scores;
  double gain = 1;
  std::map<Place, double> shifts;  ///< Each is the same for every key, and comes with its factor.

  bool operator==(const Exponentials&) const = default;
};

/// What the values are weighted with.
struct Weights {
  Exponentials exponentials;
  Factors factors;  ///< Each is the same for every key.
};

std::optional<Weights> weights_at(Tracer& tracer, const Place& place, int64_t keys);

/// Finds the division by the sum of the exponentials, among the factors or as a logarithm among the shifts, and takes
/// it out. What is left is a softmax times the factors. False if there is none.
bool take_normalizer(Tracer& tracer, Weights& weights);

}  // namespace fusemm::passes
