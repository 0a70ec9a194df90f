// Finds the ISAs that this CPU runs.
#include <stdexcept>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace treadle {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512_vnni { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
namespace neon_dotprod { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
// clang-format on

namespace {

// One build of the kernels.
struct Isa {
  const char* name;
  const Kernels& kernels;
};

#if defined(__x86_64__) && !defined(TREADLE_SIMDE)
bool can_use_amx() {
#ifdef __linux__
  unsigned eax, ebx, ecx, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  const bool has_amx_int8 = edx & (1 << 25);
  // Linux makes room for the registers only in a process that asks. Older headers lack the names of these two.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return has_amx_int8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

#ifdef TREADLE_SIMDE
std::vector<Isa> detect_isas() { return {{"avx512_vnni", avx512_vnni::kKernels}, {"amx", amx::kKernels}}; }
#else
std::vector<Isa> detect_isas() {
  std::vector<Isa> isas{{"portable", portable::kKernels}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back({"avx2", avx2::kKernels});
  // Not every compiler has names for these two features.
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  const bool has_avx_vnni = eax & (1 << 4), has_bf16 = eax & (1 << 5);
  if (has_avx_vnni) isas.push_back({"avx_vnni", avx_vnni::kKernels});
  if (!__builtin_cpu_supports("avx512vnni") || !__builtin_cpu_supports("avx512bw")) return isas;
  isas.push_back({"avx512_vnni", avx512_vnni::kKernels});
  if (has_bf16) isas.push_back({"avx512_bf16", avx512_bf16::kKernels});
  if (has_bf16 && can_use_amx()) isas.push_back({"amx", amx::kKernels});
#elif defined(__APPLE__)
  isas.push_back({"neon_dotprod", neon_dotprod::kKernels});
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (has_i8mm) isas.push_back({"neon_i8mm", neon_i8mm::kKernels});
#elif defined(__aarch64__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return isas;
  isas.push_back({"neon_dotprod", neon_dotprod::kKernels});
  // HWCAP2_I8MM, which older C libraries do not name.
  if (getauxval(AT_HWCAP2) & (1 << 13)) isas.push_back({"neon_i8mm", neon_i8mm::kKernels});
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
    if (name == isa.name) return isa.kernels;
  throw std::invalid_argument("this CPU cannot run the ISA " + name);
}

}  // namespace treadle
