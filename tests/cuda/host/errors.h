#pragma once

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <string_view>

namespace cuda_host {

/// Makes `error` this thread's last, and returns it.
cudaError_t record_error(cudaError_t error);

/// Says on stderr what an error code cannot.
void explain(std::string_view reason);

/// For a call that CUDA refuses, or that this project's rules forbid.
template <class... Values>
cudaError_t refuse(cudaError_t error, fmt::format_string<Values...> reason, Values&&... values) {
  explain(fmt::format(reason, std::forward<Values>(values)...));
  return record_error(error);
}

/// For what is undefined on a GPU. It aborts, since no caller is there to be told.
[[noreturn]] void fault(std::string_view reason);

}  // namespace cuda_host
