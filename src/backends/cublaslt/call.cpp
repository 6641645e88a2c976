#include "backends/cublaslt/call.h"

#include <algorithm>
#include <limits>

#include "cuda/library.h"
#include "plan/features.h"
#include "plan/scale_table.h"
#include "support/text.h"

namespace fusemm::cublaslt {
namespace {

using plan::Access;
using plan::Axis;
using plan::Matrix;

bool is_supported(DType a, DType b, DType accumulator, DType result) {
  if (ir::is_fp8(a) && ir::is_fp8(b)) {
    if (accumulator != DType::F32 || (a == DType::E5M2 && b == DType::E5M2)) return false;
    return result == DType::E5M2 ? a != b : ir::is_fp8(result) || ir::is_half_or_single(result);
  }
  if (a != b) return false;
  switch (a) {
    case DType::S8:
      return result == DType::S32 ? accumulator == DType::S32 : result == DType::F32 && accumulator != DType::F64;
    case DType::F16:
    case DType::BF16: return accumulator == DType::F32 && (result == a || result == DType::F32);
    case DType::F32:
    case DType::F64: return accumulator == a && result == a;
    default: return false;
  }
}

void check_matmul(const plan::Matmul& matmul, const plan::Target& target) {
  if (const auto reason = plan::beyond_plain_epilogue(matmul, "cuBLASLt")) throw Error(*reason);
  if ((!matmul.a.is_plain() || !matmul.b.is_plain()) && !plan::scale_tables_for(matmul)) {
    fail(
        "cuBLASLt takes no zero point, and scales that vary along K only for two FP8 operands that both have "
        "them, in blocks of 128 and without a batch");
  }
  if (matmul.k == 0) fail("the sum is empty");
  if (std::max({matmul.batch, matmul.m, matmul.n, matmul.k}) > std::numeric_limits<int>::max())
    fail("a dimension needs more than 31 bits");
  if (ir::is_fp8(matmul.a.data.dtype) && target.capability < 89) fail("cuBLASLt's FP8 needs sm_89 or later");
}

void check_types(const plan::Matmul& matmul, DType result) {
  const DType a = matmul.a.data.dtype;
  const DType b = matmul.b.data.dtype;
  if (!is_supported(a, b, matmul.accumulator, result)) {
    fail("cuBLASLt has no matmul of {} and {}, summed in {}, that gives {}", name_of(a), name_of(b),
         name_of(matmul.accumulator), name_of(result));
  }
}

void check_alignment(int64_t alignment, int64_t needed, const char* role) {
  if (alignment < needed) fail("cuBLASLt needs {} aligned to {} bytes, and it has {}", role, needed, alignment);
}

/// Fills in a Call for a result whose lines run along a given axis.
class CallBuilder {
 public:
  CallBuilder(const plan::Request& request, const Menu& menu, const Matrix& result)
      : request_(request), matmul_(std::get<plan::Matmul>(request.step.work)), menu_(menu), inner_(result.inner) {
    call_ = {.batch = matmul_.batch,
             .a = operand_along(inner_),
             .b = operand_along(across(inner_)),
             .d = result,
             .precision = matmul_.precision,
             .alpha = menu.alpha,
             .activation = menu.activation};
  }

  Call build() && {
    check_layouts();
    matmul_.a.scale ? add_block_scales() : add_scales();
    add_result_scale();
    for (const Menu::Addend& addend : menu_.addends) add(addend);
    check_epilogue();
    return call_;
  }

 private:
  /// The operand whose rows run along an axis of the result.
  Matrix operand_along(Axis axis) const {
    const bool is_left = axis == plan::Row;
    const Access& data = is_left ? matmul_.a.data : matmul_.b.data;
    const plan::Point extent{matmul_.batch, matmul_.extent()[axis], matmul_.k};
    return plan::either_matrix_of(data, extent, request_.buffers, is_left ? "the left operand" : "the right operand");
  }

  void check_matrix(const Matrix& matrix, int64_t alignment, const char* role) const {
    if (matrix.line_stride > std::numeric_limits<int>::max())
      fail("the row stride of {} needs more than 31 bits", role);
    check_alignment(matrix.alignment(), std::max<int64_t>(alignment, bits_of(matrix.dtype) / 8),
                    format("the address and strides of {}", role).c_str());
    const int64_t line_bytes = ir::bytes_of(matrix.dtype, matrix.line_length);
    if (call_.is_fp8() && line_bytes % 16 != 0)
      fail("for FP8, cuBLASLt needs the rows of {} to be a multiple of 16 bytes long, not {}", role, line_bytes);
  }

  void check_layouts() const {
    if (call_.is_fp8() && !call_.is_k_major()) {
      fail("cuBLASLt needs both FP8 operands contiguous along K; store the weight as [N,K] or make it constant");
    }
    const int64_t int8_alignment = call_.a.dtype == DType::S8 ? 4 : 1;
    for (const Matrix& operand : {call_.a, call_.b})
      check_matrix(operand, call_.is_fp8() ? 16 : int8_alignment, "an operand");
    check_matrix(call_.d, call_.is_fp8() ? 16 : 1, "the result");
    if (call_.d.dtype == DType::S32 && !call_.is_k_major()) {
      fail(
          "for an s32 result, cuBLASLt needs both operands contiguous along K; store the weight as [N,K] or "
          "make it constant");
    }
  }

  plan::Address aligned_address(const Access& access, const char* role) const {
    const plan::Address address = plan::address_of(access, request_.buffers);
    check_alignment(address.alignment, 16, role);
    return address;
  }

  Scale scale_of(const Access& access) const {
    if (access.dtype != DType::F32) fail("cuBLASLt reads scales as f32, not {}", name_of(access.dtype));
    return {.address = aligned_address(access, "a scale")};
  }

  void add_scales() {
    if (menu_.scales.empty()) return;
    if (!call_.is_fp8()) fail("cuBLASLt takes scales from memory only for FP8 operands");
    if (menu_.scales.size() > 2) fail("the matmul has {} scales, and cuBLASLt takes two", menu_.scales.size());
    const bool has_vectors = std::ranges::any_of(menu_.scales, [](const Access& scale) { return scale.axes() != 0; });
    for (const Access& scale : menu_.scales) {
      if (has_vectors) {
        vector_slot(scale) = scale_of(scale);
      } else {
        (call_.a_scale ? call_.b_scale : call_.a_scale) = scale_of(scale);
      }
    }
    if (has_vectors) complete_vector_scales();
  }

  std::optional<Scale>& vector_slot(const Access& scale) {
    if (!call_.a_scale && plan::is_vector(scale, matmul_.extent(), inner_)) return call_.a_scale;
    if (!call_.b_scale && plan::is_vector(scale, matmul_.extent(), across(inner_))) return call_.b_scale;
    fail("cuBLASLt takes scalar scales, or one contiguous vector for the rows and one for the columns, but no mixture");
  }

  void complete_vector_scales() {
    if (!request_.target.is_hopper()) fail("cuBLASLt has row scales only on sm_90");
    if (call_.batch > 1) fail("cuBLASLt has row scales only without a batch");
    if (ir::is_fp8(call_.d.dtype)) fail("cuBLASLt has no FP8 result with row scales");
    if (!call_.a_scale) call_.a_scale = Scale{.count = call_.d.line_length};
    if (!call_.b_scale) call_.b_scale = Scale{.count = call_.d.lines};
    call_.a_scale->mode = call_.b_scale->mode = ScaleMode::Row;
  }

  Scale block_scale_along(Axis axis) const {
    const bool is_left = axis == plan::Row;
    const plan::ScaleTable table = plan::scale_tables_for(matmul_).value().at(is_left ? 0 : 1);
    const Access& access = (is_left ? matmul_.a : matmul_.b).scale.value();
    Scale scale = scale_of(access);
    scale.mode = table.block_rows == 1 ? ScaleMode::Block1x128 : ScaleMode::Block128x128;
    if (!table.holds(access, request_.buffers)) {
      fail("cuBLASLt needs the {} operand's scales to lie in memory as {}", is_left ? "left" : "right",
           table.block_rows == 1 ? "[K/128,rows], without padding"
                                 : "[rows/128,K/128], with K/128 padded to a multiple of 4");
    }
    return scale;
  }

  void add_block_scales() {
    if (!request_.target.is_hopper()) fail("cuBLASLt has scales for blocks of 128 only on sm_90");
    if (matmul_.m % 4 != 0 || matmul_.n % 4 != 0)
      fail("with block scales, cuBLASLt needs M and N to be multiples of 4");
    if (ir::is_fp8(call_.d.dtype)) fail("cuBLASLt has no FP8 result with block scales");
    if (!menu_.scales.empty() || menu_.activation != Activation::None) {
      fail("with block scales, cuBLASLt takes no other scale and no activation");
    }
    call_.a_scale = block_scale_along(inner_);
    call_.b_scale = block_scale_along(across(inner_));
    call_.precision = Precision::Precise;  // Each block's sum is scaled in f32 anyway.
  }

  void add_result_scale() {
    if (menu_.result_scale) call_.d_scale = scale_of(*menu_.result_scale);
    if (menu_.result_factor != 1) call_.d_scale = Scale{.constant = static_cast<float>(menu_.result_factor)};
    if (menu_.amax) call_.amax = aligned_address(*menu_.amax, "the maximum");
  }

  bool is_bias_type(DType dtype) const {
    if (ir::is_fp8(call_.d.dtype)) return ir::is_half(dtype);
    return dtype == (call_.is_fp8() && call_.d.dtype == DType::F32 ? DType::BF16 : call_.d.dtype);
  }

  void add(const Menu::Addend& addend) {
    const Access& access = addend.access;
    const bool is_vector = plan::is_vector(access, matmul_.extent(), inner_);
    if (is_vector && !call_.bias && addend.coefficient == 1 && is_bias_type(access.dtype)) {
      call_.bias = aligned_address(access, "the bias");
      call_.bias_dtype = access.dtype;
    } else if (const auto matrix = plan::matrix_of(access, matmul_.extent(), inner_, request_.buffers);
               matrix && !call_.c) {
      check_matrix(*matrix, call_.is_fp8() ? 16 : 1, "the added matrix");
      call_.c = matrix;
      call_.beta = addend.coefficient;
    } else if (is_vector && !is_bias_type(access.dtype)) {
      fail("cuBLASLt cannot add a {} bias here; make it {}", name_of(access.dtype),
           name_of(is_bias_type(DType::BF16) ? DType::BF16 : call_.d.dtype));
    } else {
      fail(
          "cuBLASLt adds one unscaled vector along the result's contiguous axis, and one matrix in the result's order");
    }
  }

  void check_epilogue() const {
    if (call_.a.dtype == DType::S8 && (call_.bias || call_.activation != Activation::None))
      fail("cuBLASLt has no bias or activation for int8");
    if (call_.activation == Activation::Gelu &&
        (call_.d.dtype == DType::F64 || call_.precision == Precision::Highest)) {
      fail("cuBLASLt does not promise a GELU as exact as f64 or the highest precision asks");
    }
    if (!call_.c) return;
    const DType c = call_.c->dtype;
    const bool fits =
        ir::is_fp8(call_.d.dtype) ? ir::is_half(c) && (!call_.bias || c == call_.bias_dtype) : c == call_.d.dtype;
    if (!fits) fail("cuBLASLt cannot add a {} matrix to a {} result", name_of(c), name_of(call_.d.dtype));
  }

  const plan::Request& request_;
  const plan::Matmul& matmul_;
  const Menu& menu_;
  Axis inner_;
  Call call_;
};

}  // namespace

int64_t Call::alignment() const { return std::min({a.alignment(), b.alignment(), d.alignment()}); }

DType Call::c_dtype() const {
  if (c) return c->dtype;
  return ir::is_fp8(d.dtype) ? bias_dtype : d.dtype;
}

Call make_call(const plan::Request& request) {
  const auto* matmul = std::get_if<plan::Matmul>(&request.step.work);
  if (matmul == nullptr) fail("cuBLASLt runs only matmuls");
  if (request.target.is_cpu()) fail("cuBLASLt needs a GPU");
  if (matmul->expert_rows) fail("cuBLASLt is not given grouped matmuls, whose row counts only the device knows");
  check_matmul(*matmul, request.target);
  const Menu menu = match_menu(*matmul);
  check_types(*matmul, menu.result.dtype);

  // A result of one row or one column lies in both orders, and cuBLASLt's rules may admit only one of them.
  std::optional<std::string> refusal;
  for (const Axis inner : {plan::Column, plan::Row}) {
    const std::optional<Matrix> result = plan::matrix_of(menu.result, matmul->extent(), inner, request.buffers);
    if (!result) continue;
    Call call;
    const auto failure = cuda::failure_of([&] { call = CallBuilder(request, menu, *result).build(); });
    if (!failure) return call;
    if (!refusal) refusal = failure;
  }
  throw Error(
      refusal.value_or("the result is not a row-major or column-major matrix with a fixed distance between batches"));
}

std::string describe(const Call& call) {
  std::string text = format("{}*{}->{} {}{}", name_of(call.a.dtype), name_of(call.b.dtype), name_of(call.d.dtype),
                            call.transposes_a() ? 'T' : 'N', call.transposes_b() ? 'T' : 'N');
  const auto mention = [&](bool present, const char* word) { text += present ? format(" {}", word) : ""; };
  mention(call.is_fp8() && call.precision == Precision::Fast, "fast");
  mention(call.a.dtype == DType::F32 && call.precision != Precision::Highest, "tf32");
  constexpr std::array kScaleWords{"scales", "row_scales", "block_scales", "block_scales"};
  if (call.a_scale) mention(true, kScaleWords.at(static_cast<std::size_t>(call.a_scale->mode)));
  mention(call.c.has_value(), "residual");
  mention(call.bias.has_value(), "bias");
  mention(call.activation != Activation::None, call.activation == Activation::Relu ? "relu" : "gelu");
  mention(call.amax.has_value(), "amax");
  mention(call.d_scale.has_value(), "result_scale");
  return text;
}

}  // namespace fusemm::cublaslt
