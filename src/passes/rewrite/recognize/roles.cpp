#include "passes/rewrite/recognize/roles.h"

#include <algorithm>
#include <set>

namespace fusemm::passes {
namespace {

// The finest digits of the line that any of the indices tells apart, if they all cut it in ways that agree.
std::optional<Digits> digits_of_line(const std::vector<Index>& indices, int64_t lines) {
  std::set<int64_t> cuts{lines};
  for (const Index& index : indices) {
    if (!index.is_known()) return std::nullopt;
    for (const Digit& digit : index.digits()) {
      if (digit.variable == kLine) cuts.insert({digit.divisor, digit.divisor * digit.count()});
    }
  }
  Digits digits;
  for (int64_t below = 1; const int64_t cut : cuts) {
    if (cut % below != 0 || cut > lines) return std::nullopt;
    if (cut > below) digits.push_back({kLine, below, cut / below, lines});
    below = cut;
  }
  return digits;
}

// How far the index moves with one of those digits.
int64_t stride_of(const Index& index, const Digit& finest) {
  int64_t stride = 0;
  for (const Digit& digit : index.digits()) {
    const bool covers = digit.divisor <= finest.divisor && finest.divisor < digit.divisor * digit.count();
    if (digit.variable == kLine && covers) stride += digit.stride * (finest.divisor / digit.divisor);
  }
  return stride;
}

// Keeps the matmul's dimensions apart, since a parameter's layout may part those that row-major order would merge.
std::vector<Index> coordinates_of(const ir::Graph& graph, const Spelling& spelling) {
  const ir::Node& dot = graph[spelling.second_matmul];
  std::vector<Index> coordinates;
  int64_t inner = spelling.extent[kLine];
  for (std::size_t i = 0; i < dot.get<ir::DotAttributes>().lhs_batch.size(); ++i) {
    inner /= dot.type.shape[i];
    coordinates.push_back(divide(Index::variable(kLine, spelling.extent[kLine]), inner).quotient);
  }
  return coordinates;
}

// Each token must see one key more than the one before.
bool is_causal(const Span& span, const Roles& roles) {
  int64_t inner = count_of(roles.token);
  return std::ranges::all_of(roles.token, [&](const Digit& digit) {
    inner /= digit.count();
    return std::ranges::all_of(span.ends, [&](const Affine& end) { return stride_of(end.fixed, digit) == inner; });
  });
}

// What only a request may choose.
std::vector<Index> indices_of_requests(const Span& span) {
  std::vector<Index> indices;
  for (const auto* bounds : {&span.starts, &span.ends}) {
    for (const Affine& bound : *bounds) {
      for (const auto& [place, factor] : bound.terms) indices.push_back(place.index);
    }
  }
  for (const Affine& start : span.starts) indices.push_back(start.fixed);
  return indices;
}

}  // namespace

std::optional<Roles> roles_in(const ir::Graph& graph, const Spelling& spelling,
                              const std::optional<Place>& page_table) {
  std::vector<Index> of_requests = indices_of_requests(spelling.span), of_tokens;
  if (page_table) of_requests.push_back(page_table->index);
  for (const Affine& end : spelling.span.ends) of_tokens.push_back(end.fixed);
  const Index &query = spelling.scores.query[0].place.index, &keys = spelling.scores.keys.place.index;
  std::vector<Index> all = coordinates_of(graph, spelling);
  all.insert(all.end(), of_requests.begin(), of_requests.end());
  all.insert(all.end(), of_tokens.begin(), of_tokens.end());
  all.insert(all.end(), {query, keys, spelling.values.index});
  std::optional<Digits> digits = digits_of_line(all, spelling.extent[kLine]);
  if (!digits) return std::nullopt;

  Roles roles;
  std::ranges::stable_sort(*digits, std::greater(), [&](const Digit& digit) { return stride_of(query, digit); });
  for (const Digit& digit : *digits) {
    const auto moves = [&](const Index& index) { return stride_of(index, digit) != 0; };
    const bool picks_request = std::ranges::any_of(of_requests, moves),
               moves_end = std::ranges::any_of(of_tokens, moves);
    if (moves(keys) || moves(spelling.values.index)) {
      if (moves_end && spelling.span.is_ring) return std::nullopt;
      (picks_request || moves_end ? roles.request : roles.kv_head).push_back(digit);
    } else if (picks_request) {
      return std::nullopt;  // Lines that share their keys have lengths of their own.
    } else {
      (moves_end ? roles.token : roles.group).push_back(digit);
    }
  }
  // Where nothing tells requests from KV heads, the query's first dimension is the request.
  if (roles.request.empty() && !page_table && roles.kv_head.size() > (roles.token.empty() ? 1 : 0)) {
    roles.request.push_back(roles.kv_head.front());
    roles.kv_head.erase(roles.kv_head.begin());
  }
  return is_causal(spelling.span, roles) ? std::optional(roles) : std::nullopt;
}

}  // namespace fusemm::passes
