// abi.h as C++: in our namespace, with C linkage, and exported.
#pragma once

#include <cstdint>

namespace kvgrove {
extern "C" {
#pragma GCC visibility push(default)
#include "abi.h"
#pragma GCC visibility pop
}
}  // namespace kvgrove
