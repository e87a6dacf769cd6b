#include <algorithm>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/debug/anomaly.h>
#include <lockstep/autograd/debug/call_site.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/tensor_impl.h>
#include <lockstep/autograd/inspect.h>
#include <lockstep/base/environment.h>

namespace lockstep {
namespace {

thread_local int live_detectors = 0;

bool has_nan(const Tensor& tensor) {
  if (!tensor.defined() || !is_floating(tensor.dtype())) return false;
  const Array& values = detail::array_of(tensor);
  const Array is_nan = detail::map("anomaly", detail::functor::NotEqual{}, values, values);
  return detail::reduce("anomaly", detail::Reduce::sum, is_nan.reshape({values.numel()}), {0})
      .item<bool>();
}

void blame(const Function& function, std::string_view phase, const Tensors& given,
           const Tensors& made) {
  const auto culprit = std::ranges::find_if(made, has_nan);
  if (culprit == made.end() || std::ranges::any_of(given, has_nan)) return;
  const auto& site = detail::node_of(function).call_site;
  detail::fail("{}: its {} made the first NaN, in result {} (shape {}). It was called {}",
               function.name(), phase, culprit - made.begin(), culprit->shape(),
               site ? "at\n" + site->describe() : "before anomaly detection was turned on");
}

}  // namespace

bool detail::detecting_anomalies() {
  static const bool everywhere = environment_number("LOCKSTEP_DETECT_ANOMALY").value_or(0) != 0;
  return everywhere || live_detectors > 0;
}

void detail::inspect_forward(const Function& function, const Tensors& inputs,
                             const Tensors& outputs) {
  node_of(function).call_site = std::make_shared<CallSite>();
  // Ops inside a derivative are not the user's: the node that runs them takes the blame.
  if (!is_in_backward()) blame(function, "forward", inputs, outputs);
}

void detail::inspect_backward(const Function& function, const Tensors& grad_outputs,
                              const Tensors& grad_inputs) {
  blame(function, "backward", grad_outputs, grad_inputs);
}

DetectAnomaly::DetectAnomaly() { ++live_detectors; }
DetectAnomaly::~DetectAnomaly() { --live_detectors; }

}  // namespace lockstep
