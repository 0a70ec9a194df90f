#pragma once

#include <cfenv>

namespace treadle {

// Another library may have told this thread, or the one that started it, to flush subnormals or to round differently,
// which would change results.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;

#ifdef __x86_64__
  // MinGW's fesetenv would leave this register as it is.
  DefaultFloatMode() : callers_(__builtin_ia32_stmxcsr()) { __builtin_ia32_ldmxcsr(kDefault); }
  ~DefaultFloatMode() { __builtin_ia32_ldmxcsr(callers_); }

 private:
  static constexpr unsigned kDefault = 0x1f80;
  const unsigned callers_;
#else
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

}  // namespace treadle
