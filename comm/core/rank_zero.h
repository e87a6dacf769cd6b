#pragma once

#include <functional>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

/// A collective: rank 0 runs `action`, which may take as long as a disk needs. If that throws,
/// every rank throws the same message.
void on_rank_zero(const Group&, const std::function<void()>& action);

}  // namespace lockstep::detail
