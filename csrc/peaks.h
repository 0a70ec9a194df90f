// The machine's limits, measured on the device's own threads.
#pragma once

#include "storage.h"

namespace treadle {

double bytes_read_per_second(Device& device);
double multiply_adds_per_second(Device& device, Format format);

}  // namespace treadle
