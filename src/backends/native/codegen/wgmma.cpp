#include "backends/native/codegen/wgmma.h"

#include <vector>

#include "backends/native/codegen/scalars.h"
#include "support/text.h"

namespace fusemm::native {
namespace {

/// The immediates that follow the predicate: the operands' signs, then which are transposed.
std::string flags_of(const Wgmma& wgmma) {
  if (wgmma.b == DType::S8) return "";
  if (!ir::is_half(wgmma.b)) return ", 1, 1";
  const auto flag = [](bool is_set) { return is_set ? ", 1" : ", 0"; };
  return format(", 1, 1{}{}", wgmma.a_in_registers ? "" : flag(wgmma.a_is_mn_major), flag(wgmma.b_is_mn_major));
}

}  // namespace

std::string wgmma_struct(std::string_view name, const Wgmma& wgmma) {
  const int count = wgmma.n / 2;
  std::vector<std::string> slots;
  std::vector<std::string> acc;
  for (int i = 0; i < count; ++i) {
    slots.push_back(format("%{}", i));
    acc.push_back(format("\"+{}\"(d[{}])", wgmma.accumulator == DType::S32 ? 'r' : 'f', i));
  }
  const int a = count + 2;
  return format(
      "struct {} {{\n"
      "  static constexpr int kN = {};\n"
      "  static DEVICE void issue({}* d, {}, uint64 b, bool accumulate) {{\n"
      "    asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, %{}, 0; wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} \"\n"
      "                 \"{{{}}}, {}, %{}, p{}; }}\"\n"
      "                 : {}\n"
      "                 : \"r\"(int{{accumulate}}), \"l\"(b), {});\n"
      "  }}\n"
      "}};\n",
      name, wgmma.n, register_type(wgmma.accumulator), wgmma.a_in_registers ? "const uint32 (&a)[4]" : "uint64 a",
      count, wgmma.n, 256 / bits_of(wgmma.b), format_name(wgmma.accumulator), format_name(wgmma.a),
      format_name(wgmma.b), join(slots),
      wgmma.a_in_registers ? format("{{%{}, %{}, %{}, %{}}}", a, a + 1, a + 2, a + 3) : format("%{}", a), count + 1,
      flags_of(wgmma), join(acc), wgmma.a_in_registers ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace fusemm::native
