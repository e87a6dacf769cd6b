// Keeps history true when memory that several tensors share is written in place.
#pragma once

#include <string_view>

#include <lockstep/autograd/tensor.h>

namespace lockstep::detail {

/// Whether a write to `target` alone would have to be recorded.
bool write_needs_history(const Tensor& target);

/// Refuses a target whose history cannot take a recorded write.
void require_rewritable(std::string_view op, const Tensor& target);

/// Gives `target` the values and the history of `value`, and its base the matching history.
void overwrite(const Tensor& target, const Tensor& value);

/// Derives a view's history anew, after a recorded write to its base.
void follow_base(const Tensor& view);

}  // namespace lockstep::detail
