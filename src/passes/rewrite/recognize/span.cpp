#include "passes/rewrite/recognize/span.h"

#include <algorithm>

#include "passes/rewrite/recognize/residues.h"

namespace fusemm::passes {
namespace {

using ir::Op;
using Affines = std::vector<Affine>;

// x < min(a, b) is x < a and x < b. A minimum that a window also counts back from stays whole.
void add_split(Tracer& tracer, const Mask& mask, const Affine& margin, Affines& margins) {
  for (const auto& term : margin.terms) {
    const Place& place = term.first;
    const int64_t times = term.second;
    const auto opposes = [&](const Affine& other) {
      return other.terms.contains(place) && other.terms.at(place) == -times;
    };
    if (tracer.op_of(place) != (times > 0 ? Op::Minimum : Op::Maximum) || std::abs(times) != 1 ||
        std::ranges::any_of(mask.margins, opposes)) {
      continue;
    }
    const Affine rest = margin.plus({.terms = {term}}, -1);
    for (const int side : {0, 1})
      add_split(tracer, mask, rest.plus(affine_of(tracer, tracer.operand(place, side)), times), margins);
    return;
  }
  margins.push_back(margin);
}

// Of a margin that is `rest + slope * position`.
void add_bound(Span& span, const Affine& rest, int64_t slope) {
  if (slope < 0) span.ends.push_back(rest.plus(1));
  if (slope > 0) span.starts.push_back(Affine{}.plus(rest, -1));
}

// Of a margin on the key itself. Bounds that every key meets are dropped.
bool add_key_bound(Span& span, const Affine& margin, int64_t keys) {
  if (margin.is_at_least({0})) return true;
  return std::ranges::any_of(std::array{-1, 1}, [&](int slope) {
    const Affine rest = margin.plus({Index::variable(kKey, keys)}, -slope);
    if (!rest.varies_with_key()) add_bound(span, rest, slope);
    return !rest.varies_with_key();
  });
}

// Drops the starts, or with a `sign` of -1 the ends, that another one implies wherever no premise is negative.
void keep_tightest(Affines& bounds, int64_t sign, const Affines& premises) {
  for (std::size_t i = bounds.size(); i-- > 0;) {
    const bool is_implied = std::ranges::any_of(bounds, [&](const Affine& other) {
      const Affine lead = Affine{}.plus(other, sign).plus(bounds[i], -sign);
      return &other != &bounds[i] &&
             std::ranges::any_of(premises, [&](const Affine& premise) { return lead.is_at_least(premise); });
    });
    if (is_implied) bounds.erase(bounds.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

bool is_never_empty(const Span& span) {
  return std::ranges::all_of(span.starts, [&](const Affine& start) {
    return std::ranges::all_of(span.ends, [&](const Affine& end) { return end.is_at_least(start.plus(1)); });
  });
}

std::optional<Span> linear_span(const Affines& margins, int64_t keys) {
  Span span;
  if (!std::ranges::all_of(margins, [&](const Affine& margin) { return add_key_bound(span, margin, keys); }))
    return std::nullopt;
  Span in_cache = span;
  in_cache.starts.push_back({0});
  in_cache.ends.push_back({keys});
  span.may_be_empty = !is_never_empty(in_cache);
  return span;
}

// (newest - key) mod keys is how far the key's position lies below `newest`, so a margin with that residue bounds the
// position. All margins must count from the same one. Those without a residue go to `of_keys`.
std::optional<Span> positions_in_ring(Tracer& tracer, const Affines& margins, int64_t keys, Span& of_keys) {
  Span span{.is_ring = true};
  std::set<Affine> origins;
  for (const Affine& margin : margins) {
    const auto parts = residues_of(tracer, margin, keys);
    if (!parts || parts->residues.size() > 1) return std::nullopt;
    if (parts->residues.empty()) {
      if (!add_key_bound(of_keys, parts->affine, keys)) return std::nullopt;
      continue;
    }
    const auto& [x, times] = *parts->residues.begin();
    const Affine newest = x.plus({Index::variable(kKey, keys)}, 1);
    if (std::abs(times) != 1 || newest.varies_with_key() || parts->affine.varies_with_key()) return std::nullopt;
    add_bound(span, parts->affine.plus(newest, times), -times);
    origins.insert(newest);
  }
  if (origins.size() != 1) return std::nullopt;
  span.ends.push_back(origins.begin()->plus(1));
  span.starts.push_back(origins.begin()->plus(1 - keys));
  return span;
}

std::optional<Span> ring_span(Tracer& tracer, const Affines& margins, int64_t keys, const Affines& premises) {
  Span of_keys;
  std::optional<Span> span = positions_in_ring(tracer, margins, keys, of_keys);
  if (!span) return std::nullopt;
  keep_tightest(span->ends, -1, premises);
  if (span->ends.size() != 1 || !of_keys.starts.empty()) return std::nullopt;

  // Whole turns change no key. Without them, the end is most often just the graph's own length.
  Affine& end = span->ends[0];
  const int64_t turns = divide(end.fixed.most() + keys / 2, keys).quotient.base();
  end = end.plus(-turns * keys);
  for (Affine& start : span->starts) start = start.plus(-turns * keys);

  // The operation has only the keys that the last token has not overwritten.
  const Affine length{end.fixed.most(), end.terms}, oldest = length.plus(-keys);
  const auto starts_from = [&](const Affine& position) {
    return std::ranges::any_of(span->starts, [&](const Affine& start) { return start.is_at_least(position); });
  };
  if (!starts_from(oldest)) return std::nullopt;
  // Of those, `key < length` hides the ones with negative positions, which have not been written yet.
  for (const Affine& written : of_keys.ends) {
    if (!written.is_at_least(end) || !length.is_at_least(written)) return std::nullopt;
    span->starts.push_back({0});
  }
  span->may_be_negative = !starts_from({0});
  span->may_be_empty = !is_never_empty(*span);
  std::erase_if(span->starts, [&](const Affine& start) {
    return oldest.is_at_least(start) || (!span->may_be_negative && Affine{0}.is_at_least(start));
  });
  return span;
}

// A start that keeps its distance from the only end is a window.
void take_window(Span& span, int64_t keys) {
  if (span.ends.size() > 1) return;
  const Affine end = span.ends.empty() ? Affine{keys} : span.ends[0];
  const auto window = std::ranges::find_if(span.starts, [&](const Affine& start) {
    return end.plus(start, -1).is_constant() && end.is_at_least(start.plus(1));
  });
  if (window == span.starts.end()) return;
  span.window = end.plus(*window, -1).fixed.base();
  span.starts.erase(window);
}

}  // namespace

std::optional<Span> span_of(Tracer& tracer, const Mask& mask) {
  Affines margins, premises{{0}};
  for (const Affine& margin : mask.margins) add_split(tracer, mask, margin, margins);
  for (const auto& [place, wanted] : mask.of_lines) {
    if (const auto margin = margin_of(tracer, place, wanted)) premises.push_back(*margin);
  }
  std::optional<Span> span = linear_span(margins, mask.keys);
  if (!span) span = ring_span(tracer, margins, mask.keys, premises);
  if (!span) return std::nullopt;
  keep_tightest(span->starts, 1, premises);
  keep_tightest(span->ends, -1, premises);
  take_window(*span, mask.keys);
  span->may_be_empty |= !mask.of_lines.empty();
  return span;
}

}  // namespace fusemm::passes
