// The machine's limits, measured on the device's own threads.
#pragma once

#include <optional>

#include "storage.h"

namespace treadle {

double bytes_read_per_second(Device& device);
double multiply_adds_per_second(Device& device, Format format);
// What a job on all threads takes beyond its items. There is none if other programs kept the threads from their cores.
std::optional<double> seconds_per_barrier(Device& device);

}  // namespace treadle
