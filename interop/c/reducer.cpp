#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/interop/c/calls.h>
#include <lockstep/interop/gradient_reducer.h>
#include <lockstep/reducer/core/agreement.h>

namespace lockstep::detail {
namespace {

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

struct lockstep_reducer {
  lockstep::detail::ParameterList parameters;
  lockstep::GradientReducer reducer;
  std::optional<std::vector<lockstep::Array>> means;
};

namespace lockstep::detail {
extern "C" {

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
