#include "tensors.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>

namespace fusemm::python {

/// DLPackExchangeAPI, as DLPack 1.2 lays it out. Its functions return 0, or set a Python exception.
struct Framework::ExchangeApi {
  std::uint32_t major_version, minor_version;
  const ExchangeApi* previous;
  void *allocate, *export_owning, *import_owning;
  int (*view_of)(void* tensor, nb::dlpack::dltensor* view);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

namespace {

enum class Tag : char { Tensor, Integer, Real, Text, Sequence, Identity };

// No kernel gains from more alignment than this.
constexpr std::uintptr_t kFullAlignment = 16;

template <class... Plain>
void append(std::string& key, const Plain&... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
}

void add_sizes(std::span<const std::int64_t> shape, const std::int64_t* strides, std::vector<std::int64_t>& sizes) {
  sizes.insert(sizes.end(), shape.begin(), shape.end());
  for (std::size_t i = 0; i < shape.size(); ++i) sizes.push_back(shape[i] > 1 ? strides[i] : 0);
}

void* start_of(const nb::dlpack::dltensor& view) { return static_cast<char*>(view.data) + view.byte_offset; }
void* pointer_from(nb::handle integer) { return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(integer)); }

}  // namespace

std::span<const std::int64_t> Signature::shape_of(int tensor) const {
  return std::span(sizes).subspan(tensors[tensor].start, tensors[tensor].rank);
}

std::span<const std::int64_t> Signature::strides_of(int tensor) const {
  return std::span(sizes).subspan(tensors[tensor].start + tensors[tensor].rank, tensors[tensor].rank);
}

Framework::Framework(nb::handle tensor_type, nb::handle exchange_api, nb::object describe, nb::object stream_of)
    : tensor_type_(nb::borrow(tensor_type)), describe_(std::move(describe)), stream_of_(std::move(stream_of)) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(exchange_api.ptr(), kCapsuleName) == 0) return;
  api_ = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(exchange_api.ptr(), kCapsuleName));
  while (api_ != nullptr && api_->major_version != 1) api_ = api_->previous;
  if (api_ != nullptr && api_->view_of == nullptr) api_ = nullptr;
}

bool Framework::is_tensor(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

bool Framework::are_plain(const nb::tuple& arguments, const nb::tuple& types, bool records_gradients) const {
  for (const nb::handle argument : arguments) {
    if (argument.is_none() || !is_tensor(argument)) continue;
    bool is_known = false;
    for (const nb::handle type : types) is_known |= argument.type().is(type);
    if (!is_known || nb::cast<bool>(argument.attr(is_neg_)())) return false;
    if (records_gradients && nb::cast<bool>(argument.attr(requires_grad_))) return false;
  }
  return true;
}

void Framework::add_tensor(nb::handle tensor, Signature& signature) const {
  std::vector<std::int64_t>& sizes = signature.sizes;
  Signature::Tensor added{.start = sizes.size()};
  std::optional<int> cuda_device;
  append(signature.key, Tag::Tensor);
  if (api_ == nullptr) {
    const nb::object description = describe_(tensor);
    added.address = pointer_from(description[0]);
    const auto shape = nb::cast<std::vector<std::int64_t>>(description[1]);
    add_sizes(shape, nb::cast<std::vector<std::int64_t>>(description[2]).data(), sizes);
    add(description[3], signature);
    cuda_device = nb::cast<std::optional<int>>(description[4]);
  } else if (nb::dlpack::dltensor view; api_->view_of(tensor.ptr(), &view) != 0) {
    PyErr_Clear();  // The operator's own checks can name the argument.
    signature.is_complete = false;
  } else {
    added.address = start_of(view);
    if (view.device.device_type == nb::device::cuda::value) cuda_device = view.device.device_id;
    append(signature.key, view.device, view.dtype);
    add_sizes({view.shape, view.shape + view.ndim}, view.strides, sizes);
  }
  added.rank = (sizes.size() - added.start) / 2;
  append(signature.key, added.rank, std::countr_zero(reinterpret_cast<std::uintptr_t>(added.address) | kFullAlignment));
  signature.tensors.push_back(added);
  if (!signature.cuda_device) signature.cuda_device = cuda_device;
}

void Framework::add(nb::handle argument, Signature& signature) const {
  PyObject* const object = argument.ptr();
  if (argument.is_none()) {
    append(signature.key, Tag::Identity, object);
  } else if (is_tensor(argument)) {
    add_tensor(argument, signature);
  } else if (std::int64_t integer = 0; PyLong_CheckExact(object) && nb::try_cast(argument, integer)) {
    append(signature.key, Tag::Integer, integer);
  } else if (PyFloat_Check(object)) {
    append(signature.key, Tag::Real, PyFloat_AsDouble(object));
  } else if (PyUnicode_Check(object)) {
    const auto text = nb::cast<std::string_view>(argument);
    append(signature.key, Tag::Text, text.size());
    signature.key += text;
  } else if (PyTuple_Check(object) || PyList_Check(object)) {
    append(signature.key, Tag::Sequence, nb::len(argument));
    for (const nb::handle element : argument) add(element, signature);
  } else {
    append(signature.key, Tag::Identity, object);
    signature.identities.push_back(argument);
  }
}

void* Framework::address_of(nb::handle tensor) const {
  if (api_ == nullptr) return pointer_from(describe_(tensor)[0]);
  nb::dlpack::dltensor view;
  if (api_->view_of(tensor.ptr(), &view) != 0) throw nb::python_error();
  return start_of(view);
}

void* Framework::current_stream(int cuda_device) const {
  if (api_ == nullptr) return pointer_from(stream_of_(cuda_device));
  void* stream = nullptr;
  if (api_->current_stream(nb::device::cuda::value, cuda_device, &stream) != 0) throw nb::python_error();
  return stream;
}

}  // namespace fusemm::python
