#include "readers/bundle.h"

#include <algorithm>

namespace fusemm::readers {

Bundle::Bundle(std::vector<Bundle> elements) : elements_(std::make_shared<std::vector<Bundle>>(std::move(elements))) {
  for (const Bundle& element : *elements_) {
    depth_ = std::max(depth_, element.depth_ + 1);
    size_ += element.size_;
  }
  if (depth_ > kMaxNesting) fail("this tuple is nested more than {} deep", kMaxNesting);
  if (size_ - 1 > kMaxTupleElements) fail("this tuple has more than {} elements in all", kMaxTupleElements);
}

const Value& Bundle::value() const {
  if (!value_) fail("expected a tensor, found a tuple");
  return *value_;
}

const std::vector<Bundle>& Bundle::elements() const {
  if (value_) fail("expected a tuple, found {}", to_string(value_->type()));
  return *elements_;
}

std::vector<Bundle> Bundle::leaves() const {
  std::vector<Bundle> found;
  collect(found);
  return found;
}

void Bundle::collect(std::vector<Bundle>& leaves) const {
  if (value_) return leaves.push_back(*this);
  for (const Bundle& element : *elements_) element.collect(leaves);
}

bool Bundle::has_type(const Type& type) const {
  if (value_ || type.tensor) return value_ && type.tensor == value_->type();
  return std::ranges::equal(*elements_, type.elements, &Bundle::has_type);
}

Type Bundle::type() const {
  if (value_) return {value_->type()};
  Type tuple;
  for (const Bundle& element : *elements_) tuple.elements.push_back(element.type());
  return tuple;
}

void Bundle::expect(const Type& type, std::string_view what) const {
  if (!has_type(type)) fail("{} is {}, but is declared as {}", what, describe(this->type()), describe(type));
}

Bundle Bundle::laid_out_as(const Type& type, std::string_view what) const {
  expect(type, what);
  const std::vector<Bundle> tensors = leaves();
  auto next = tensors.begin();
  return of(type, [&](const Type&) { return (next++)->value(); });
}

}  // namespace fusemm::readers
