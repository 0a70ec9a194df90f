#include <pthread/qos.h>
#include <sys/sysctl.h>

#include "os.h"

namespace treadle::os {

// No thread can be tied to a core. The class above this one is meant for drawing the screen.
void prefer_performance_cores() { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

#if defined(__x86_64__)
// No Mac has it.
bool enable_amx() { return false; }
#elif defined(__aarch64__)
ArmFeatures arm_features() {
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  // The first of Apple's Macs had the dot product already.
  return {.dotprod = true, .i8mm = has_i8mm != 0};
}
#endif

}  // namespace treadle::os
