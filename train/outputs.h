#pragma once

#include <lockstep/train/options.h>

namespace lockstep::detail {

/// Throws, before any work is done, if a run could not write a file or would lose one by it.
void require_writable_outputs(const train::Options&);

}  // namespace lockstep::detail
