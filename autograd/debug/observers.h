#pragma once

#include <lockstep/autograd/inspect.h>

namespace lockstep::detail {

void notify_observers(const BackwardEvent&);
bool has_observers();

}  // namespace lockstep::detail
