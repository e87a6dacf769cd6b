// The C interface. Each function runs inside status_of(), which turns an exception into a status.
#include <array>
#include <cstdio>
#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/comm/mpi.h>
#include <lockstep/interop/c_api.h>
#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/reducer/core/agreement.h>

namespace lockstep::detail {
namespace {

/// The size is fixed, so that running out of memory can be reported too.
thread_local std::array<char, 4096> last_error{};

/// Keeps the exception that is being handled for lockstep_last_error(), under `function`'s name.
lockstep_status status_of_failure(const char* function) noexcept {
  const auto keep = [&](const char* text, lockstep_status status) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, text);
    return status;
  };
  try {
    throw;
  } catch (const GroupError& error) {
    return keep(error.what(), LOCKSTEP_GROUP_ERROR);
  } catch (const std::exception& error) {
    return keep(error.what(), LOCKSTEP_ERROR);
  } catch (...) {
    return keep("an unknown exception", LOCKSTEP_ERROR);
  }
}

template <class Body>
lockstep_status status_of(const char* function, const Body& body) noexcept {
  try {
    body();
    return LOCKSTEP_OK;
  } catch (...) {
    return status_of_failure(function);
  }
}

template <class T>
T& pointee(const char* argument, T* pointer) {
  if (pointer == nullptr) fail("'{}' is null", argument);
  return *pointer;
}

Array array_from_c(const lockstep_array& array) {
  using enum Dtype;
  constexpr std::array dtypes{float32, float64, int32, int64, uint8, float16, bfloat16};
  if (array.dtype < LOCKSTEP_FLOAT32 || array.dtype > LOCKSTEP_BFLOAT16) {
    fail("{} is not a dtype", array.dtype);
  }
  return Array::wrap(array.data, {array.count}, dtypes[array.dtype - LOCKSTEP_FLOAT32]);
}

/// MPI would end the job, rather than report any of these.
MPI_Comm communicator_of(int handle) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0) fail("call it between MPI_Init and MPI_Finalize");
  MPI_Comm communicator = MPI_Comm_f2c(handle);
  if (communicator == MPI_Comm{}) fail("{} is not the handle of a communicator", handle);
  return communicator;
}

ReduceOp op_from_c(int op) {
  using enum ReduceOp;
  if (op < LOCKSTEP_SUM || op > LOCKSTEP_MAX) fail("{} is not a reduction", op);
  return std::array{sum, mean, min, max}[op - LOCKSTEP_SUM];
}

struct ParameterList {
  void append(const lockstep_parameter& parameter) {
    const char* name = &pointee("name", parameter.name);
    if (!indices.emplace(name, named.size()).second) fail("two are called '{}'", name);
    named.push_back({name, array_from_c(parameter.values)});
  }

  std::size_t index_of(const char* name) const {
    const auto found = indices.find(&pointee("name", name));
    if (found == indices.end()) fail("no parameter is called '{}'", name);
    return found->second;
  }

  std::vector<GradientReducer::Named> named;
  std::map<std::string, std::size_t, std::less<>> indices;
};

/// A collective, so that no rank is left waiting for one whose list is bad.
ParameterList agree_on_list(const Group& group, const lockstep_parameter* parameters,
                            std::size_t count) {
  ParameterList list;
  std::string problem;
  try {
    while (list.named.size() < count) {
      list.append((&pointee("parameters", parameters))[list.named.size()]);
    }
  } catch (const Error& error) {
    problem = error.what();
  }
  const auto complaint = first_complaint(group, problem, "has a bad parameter");
  if (complaint) fail("{}", *complaint);
  return list;
}

}  // namespace
}  // namespace lockstep::detail

struct lockstep_group {
  lockstep::Group group;
};

struct lockstep_reducer {
  lockstep::detail::ParameterList parameters;
  lockstep::GradientReducer reducer;
  std::optional<std::vector<lockstep::Array>> means;
};

namespace lockstep::detail {
extern "C" {

const char* lockstep_last_error() { return last_error.data(); }

lockstep_status lockstep_group_world(lockstep_group** group) {
  return status_of(__func__, [&] {
    pointee("group", group) = nullptr;
    *group = new lockstep_group{Group::world()};
  });
}

lockstep_status lockstep_group_from_mpi_handle(int communicator, lockstep_group** group) {
  return status_of(__func__, [&] {
    pointee("group", group) = nullptr;
    *group = new lockstep_group{from_mpi(communicator_of(communicator))};
  });
}

void lockstep_group_free(lockstep_group* group) { delete group; }

lockstep_status lockstep_group_rank(const lockstep_group* group, int* rank) {
  return status_of(__func__, [&] { pointee("rank", rank) = pointee("group", group).group.rank(); });
}

lockstep_status lockstep_group_size(const lockstep_group* group, int* size) {
  return status_of(__func__, [&] { pointee("size", size) = pointee("group", group).group.size(); });
}

lockstep_status lockstep_group_all_reduce(const lockstep_group* group, lockstep_array array,
                                          int op) {
  return status_of(__func__, [&] {
    pointee("group", group).group.all_reduce(array_from_c(array), op_from_c(op));
  });
}

lockstep_status lockstep_group_broadcast(const lockstep_group* group, lockstep_array array,
                                         int root) {
  return status_of(__func__,
                   [&] { pointee("group", group).group.broadcast(array_from_c(array), root); });
}

lockstep_status lockstep_group_barrier(const lockstep_group* group) {
  return status_of(__func__, [&] { pointee("group", group).group.barrier(); });
}

lockstep_status lockstep_reducer_create(const lockstep_group* group,
                                        const lockstep_parameter* parameters, size_t count,
                                        size_t bucket_bytes, lockstep_reducer** reducer) {
  return status_of(__func__, [&] {
    pointee("reducer", reducer) = nullptr;
    const Group& ranks = pointee("group", group).group;
    const ParameterList list = agree_on_list(ranks, parameters, count);
    *reducer = new lockstep_reducer{
        list, GradientReducer(list.named, ranks, {.bucket_bytes = bucket_bytes})};
  });
}

void lockstep_reducer_free(lockstep_reducer* reducer) { delete reducer; }

lockstep_status lockstep_reducer_begin(lockstep_reducer* reducer, double samples) {
  return status_of(__func__, [&] {
    pointee("reducer", reducer).means.reset();
    reducer->reducer.begin(samples);
  });
}

lockstep_status lockstep_reducer_add(lockstep_reducer* reducer, const char* name,
                                     lockstep_array gradient) {
  return status_of(__func__, [&] {
    lockstep_reducer& self = pointee("reducer", reducer);
    std::size_t index = 0;
    Array values;
    try {
      index = self.parameters.index_of(name);
      values = array_from_c(gradient);
    } catch (const Error& error) {
      self.reducer.fail(error.what());
      throw;
    }
    self.reducer.add(index, values);
  });
}

lockstep_status lockstep_reducer_fail(lockstep_reducer* reducer, const char* reason) {
  return status_of(__func__, [&] {
    pointee("reducer", reducer).reducer.fail(reason != nullptr ? reason : "no reason was given");
    pointee("reason", reason);
  });
}

lockstep_status lockstep_reducer_finish(lockstep_reducer* reducer) {
  return status_of(__func__, [&] {
    lockstep_reducer& self = pointee("reducer", reducer);
    self.means = self.reducer.finish();
  });
}

lockstep_status lockstep_reducer_mean(const lockstep_reducer* reducer, const char* name,
                                      lockstep_array mean, int* used) {
  return status_of(__func__, [&] {
    const lockstep_reducer& self = pointee("reducer", reducer);
    const std::size_t index = self.parameters.index_of(name);
    const Array& like = self.parameters.named[index].values;
    const Array destination = array_from_c(mean);
    if (destination.dtype() != like.dtype() || destination.shape() != like.shape()) {
      fail("'{}' is {} {}, but the array is {} {}", name, like.dtype(), like.shape(),
           destination.dtype(), destination.shape());
    }
    if (!self.means) fail("there are means only between a finish that succeeded and a begin");
    const Array& source = (*self.means)[index];
    if (source.defined()) {
      destination.copy_(source);
    } else {
      destination.fill_(0);
    }
    if (used != nullptr) *used = source.defined() ? 1 : 0;
  });
}

}  // extern "C"
}  // namespace lockstep::detail
