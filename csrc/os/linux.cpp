#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os.h"

namespace treadle::os {

// Linux moves busy threads to them unasked.
void prefer_performance_cores() {}

#if defined(__x86_64__)
bool enable_amx() {
  // Linux makes room for the registers only in a process that asks. Older headers lack the names of these two.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__aarch64__)
ArmFeatures arm_features() {
  // HWCAP2_I8MM, which older C libraries do not name.
  constexpr int kI8mm = 1 << 13;
  return {.dotprod = bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP), .i8mm = bool(getauxval(AT_HWCAP2) & kI8mm)};
}
#endif

}  // namespace treadle::os
