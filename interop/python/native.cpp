// lockstep_ddp._native: the groups and the GradientReducer, with DLPack capsules for arrays. It
// knows nothing of PyTorch. lockstep_ddp/_native.pyi has its types.
//
// Every call and every destructor that may wait releases the GIL, since a group's thread needs it
// to run a job or to free a tensor.

#include <dlpack/dlpack.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <utility>

#include <lockstep/array/threads.h>
#include <lockstep/comm/core/interruption.h>
#include <lockstep/comm/core/options.h>
#include <lockstep/comm/mpi/point_to_point.h>
#include <lockstep/comm/mpi/world.h>
#include <lockstep/comm/watchdog/slow_unwinding.h>
#include <lockstep/interop/dlpack.h>
#include <lockstep/interop/gradient_reducer.h>

namespace py = pybind11;

/// An Array is a capsule that no one has consumed yet, and an undefined one is None.
template <>
struct pybind11::detail::type_caster<lockstep::Array> {
  PYBIND11_TYPE_CASTER(lockstep::Array, const_name("capsule"));

  bool load(handle source, bool /*convert*/) {
    if (source.is_none()) return true;
    if (PyCapsule_IsValid(source.ptr(), "dltensor") == 0) return false;
    value = lockstep::from_dlpack(tensor_in(source.ptr()));
    return PyCapsule_SetName(source.ptr(), "used_dltensor") == 0;
  }

  static handle cast(const lockstep::Array& array, return_value_policy /*policy*/,
                     handle /*parent*/) {
    if (!array.defined()) return none().release();
    return PyCapsule_New(lockstep::to_dlpack(array), "dltensor", [](PyObject* capsule) {
      if (PyCapsule_IsValid(capsule, "dltensor") != 0)
        tensor_in(capsule)->deleter(tensor_in(capsule));
    });
  }

 private:
  static DLManagedTensor* tensor_in(PyObject* capsule) {
    return static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
};

namespace lockstep::detail::python {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

struct DeleteWithoutGil {
  template <class T>
  void operator()(T* object) const {
    const py::gil_scoped_release released;
    std::default_delete<T>()(object);
  }
};

template <class T>
auto bind_class(const py::module_& module, const char* name) {
  return py::class_<T, std::unique_ptr<T, DeleteWithoutGil>>(module, name, py::module_local());
}

std::atomic<unsigned long> main_thread = 0;
std::atomic<bool> has_raised_an_error = false;

/// Whether Ctrl-C is pending and will raise KeyboardInterrupt. No handler may run here, in the
/// middle of a collective, so the signal is left pending.
bool has_keyboard_interrupt() {
  if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return false;
  const py::gil_scoped_acquire gil;
  const py::module_ signals = py::module_::import("_signal");
  if (!signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"))) return false;
  if (PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetInterrupt();
  return true;
}

void bind_errors(py::module_& module) {
  const auto error = py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<GroupError>(module, "GroupError", error);
  // This one is tried first. A wait that Ctrl-C has ended raises KeyboardInterrupt instead.
  py::register_local_exception_translator([](std::exception_ptr failure) {
    has_raised_an_error = true;
    if (PyErr_CheckSignals() == 0) std::rethrow_exception(std::move(failure));
  });
}

/// The job is freed as soon as it has run, since the interpreter may end once it is done.
Work submit(const Group& group, std::function<void()> job) {
  return group.submit([job = std::move(job)]() mutable { std::exchange(job, nullptr)(); });
}

void bind_group(py::module_& module) {
  py::enum_<ReduceOp>(module, "ReduceOp", py::module_local())
      .value("sum", ReduceOp::sum)
      .value("mean", ReduceOp::mean)
      .value("min", ReduceOp::min)
      .value("max", ReduceOp::max);
  bind_class<Work>(module, "Job").def("wait", &Work::wait, WithoutGil()).def("done", &Work::done);
  bind_class<Group>(module, "Group")
      .def_static("world", &Group::world, WithoutGil())
      .def_static("subgroup", &make_subgroup, WithoutGil())
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def_property_readonly("local_size", &Group::local_size)
      .def("duplicate", &duplicate_for_any_thread, py::arg("jobs_are_awaited"), WithoutGil())
      .def("submit", &submit, WithoutGil())
      .def("abort", &Group::abort, WithoutGil())
      .def("barrier", &Group::barrier, WithoutGil())
      .def("all_reduce", &Group::all_reduce, WithoutGil())
      .def("broadcast", &Group::broadcast, WithoutGil())
      .def("reduce", &Group::reduce, WithoutGil())
      .def("all_gather", &Group::all_gather, WithoutGil())
      .def("gather", &Group::gather, WithoutGil())
      .def("scatter", &Group::scatter, WithoutGil())
      .def("reduce_scatter", &Group::reduce_scatter, WithoutGil())
      .def("all_to_all", &Group::all_to_all, WithoutGil());
  bind_class<PointToPoint::Transfer>(module, "Transfer")
      .def("wait", &PointToPoint::Transfer::wait, WithoutGil());
  bind_class<PointToPoint>(module, "PointToPoint")
      .def_static(
          "of", [](const Group& group) { return PointToPoint(group); }, WithoutGil())
      .def("send", &PointToPoint::send, WithoutGil())
      .def("receive", &PointToPoint::receive, WithoutGil())
      .def("abort", &PointToPoint::abort, WithoutGil());
}

using NamedArrays = std::vector<std::pair<std::string, Array>>;

std::vector<GradientReducer::Named> as_named(const NamedArrays& pairs) {
  std::vector<GradientReducer::Named> named;
  named.reserve(pairs.size());
  for (const auto& [name, values] : pairs) named.push_back({name, values});
  return named;
}

std::unique_ptr<GradientReducer, DeleteWithoutGil> make_reducer(const Group& group,
                                                                const NamedArrays& parameters,
                                                                const NamedArrays& buffers,
                                                                std::size_t bucket_bytes) {
  GradientReducerOptions options{.bucket_bytes = bucket_bytes};
  // Buffers that have no mean follow rank 0, as all do in PyTorch.
  for (const auto& [name, values] : buffers) {
    if (!is_floating(values.dtype())) options.buffer_sync[name] = nn::BufferSync::rank_zero;
  }
  const py::gil_scoped_release released;
  return std::unique_ptr<GradientReducer, DeleteWithoutGil>(
      std::make_unique<GradientReducer>(as_named(parameters), group, options, as_named(buffers))
          .release());
}

void bind_reducer(py::module_& module) {
  bind_class<GradientReducer>(module, "GradientReducer")
      .def(py::init(&make_reducer))
      .def("begin", &GradientReducer::begin, WithoutGil())
      .def("begin_local", &GradientReducer::begin_local, WithoutGil())
      .def("expect", &GradientReducer::expect, WithoutGil())
      .def("add", &GradientReducer::add, WithoutGil())
      .def("fail", &GradientReducer::fail, WithoutGil())
      .def("finish", &GradientReducer::finish, WithoutGil())
      .def("finish_local", &GradientReducer::finish_local, WithoutGil())
      .def("local_gradient", &GradientReducer::local_gradient, WithoutGil())
      .def("set_local_gradient", &GradientReducer::set_local_gradient, WithoutGil());
}

void host_python(unsigned long thread, int rank, int stack_signal) {
  main_thread = thread;
  // Our OpenMP workers would spin after each copy, on the cores that PyTorch's threads need.
  set_num_threads(1);
  set_interruption_check(has_keyboard_interrupt);
  watchdog::allow_slow_unwinding(rank, stack_signal, [] { return has_raised_an_error.load(); });
}

}  // namespace
}  // namespace lockstep::detail::python

PYBIND11_MODULE(_native, module) {
  using namespace lockstep::detail::python;
  bind_errors(module);
  bind_group(module);
  bind_reducer(module);
  module.def("host_python", &host_python);
}
