#pragma once

#include <cfenv>

namespace treadle {

// Another library may have told this thread to flush subnormals or to round differently, which would
// change results. Threads started within the scope inherit the default mode too.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

}  // namespace treadle
