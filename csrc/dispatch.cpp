// Finds the ISAs that this CPU runs.
#include <stdexcept>

#include "kernels.h"
#include "os/os.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace treadle {

// clang-format off
namespace portable { const Kernels& kernels(); }
namespace avx2 { const Kernels& kernels(); }
namespace avx_vnni { const Kernels& kernels(); }
namespace avx512_vnni { const Kernels& kernels(); }
namespace avx512_bf16 { const Kernels& kernels(); }
namespace amx { const Kernels& kernels(); }
namespace neon_dotprod { const Kernels& kernels(); }
namespace neon_i8mm { const Kernels& kernels(); }
// clang-format on

namespace {

// One build of the kernels.
struct Isa {
  const char* name;
  const Kernels& (*kernels)();
};

#if defined(__x86_64__) && !defined(TREADLE_SIMDE)
bool can_use_amx() {
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  const bool has_amx_int8 = edx & (1 << 25);
  return has_amx_int8 && os::enable_amx();
}
#endif

#ifdef TREADLE_SIMDE
std::vector<Isa> detect_isas() { return {{"avx512_vnni", avx512_vnni::kernels}, {"amx", amx::kernels}}; }
#else
std::vector<Isa> detect_isas() {
  std::vector<Isa> isas{{"portable", portable::kernels}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back({"avx2", avx2::kernels});
  // Not every compiler has names for these two features.
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  const bool has_avx_vnni = eax & (1 << 4), has_bf16 = eax & (1 << 5);
  if (has_avx_vnni) isas.push_back({"avx_vnni", avx_vnni::kernels});
  if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bw")) return isas;
  isas.push_back({"avx512_vnni", avx512_vnni::kernels});
  if (has_bf16) isas.push_back({"avx512_bf16", avx512_bf16::kernels});
  if (has_bf16 && can_use_amx()) isas.push_back({"amx", amx::kernels});
#elif defined(__aarch64__)
  const os::ArmFeatures has = os::arm_features();
  if (!has.dotprod) return isas;
  isas.push_back({"neon_dotprod", neon_dotprod::kernels});
  if (has.i8mm) isas.push_back({"neon_i8mm", neon_i8mm::kernels});
#endif
  return isas;
}
#endif

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : detect_isas()) names.push_back(isa.name);
  return names;
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : detect_isas())
    if (name == isa.name) return isa.kernels();
  throw std::invalid_argument("this CPU cannot run the ISA " + name);
}

}  // namespace treadle
