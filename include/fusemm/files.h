#pragma once

#include <map>
#include <string>
#include <string_view>

#include "fusemm/tensor.h"
#include "fusemm/types.h"

namespace fusemm {

/// Reads a safetensors file. The format has no 4-bit integers: they come as S8 and U8, for `fit_tensor` to narrow.
std::map<std::string, Tensor> load_tensors(const std::string& path);

/// Writes a safetensors file, whole or not at all. A device such as /dev/stdout is written to, not replaced.
void save_tensors(const std::string& path, const std::map<std::string, Tensor>& tensors);

/// A loaded tensor as one of the type that a program expects. Throws an Error that starts with `name` if the element
/// type or the shape is wrong, or if a code does not fit in 4 bits.
Tensor fit_tensor(Tensor tensor, const TensorType& expected, std::string_view name);

}  // namespace fusemm
