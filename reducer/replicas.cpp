#include <algorithm>
#include <optional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/scatter_gather.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/reducer/ddp/followers.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/replicas.h>

namespace lockstep::detail {
namespace {

bool has_rows(const Tensor& tensor) { return tensor.defined() && tensor.dim() > 0; }

/// The length that all the tensors of a batch share, if any has one.
std::optional<std::int64_t> batch_length(const std::vector<Tensors>& batch) {
  std::optional<Shape> first;
  for (const Tensors& argument : batch) {
    for (const Tensor& tensor : argument) {
      if (!has_rows(tensor)) continue;
      if (!first) first = tensor.shape();
      if (tensor.size(0) == (*first)[0]) continue;
      fail(
          "DataParallel: arguments of shapes {} and {} differ in length. Pass what is not part of "
          "the batch as CopiedWhole{{tensor}}",
          *first, tensor.shape());
    }
  }
  return first ? std::optional((*first)[0]) : std::nullopt;
}

}  // namespace

Replicas::Replicas(const std::function<std::unique_ptr<nn::Module>()>& make,
                   std::vector<Device> devices) {
  if (devices.empty()) fail("DataParallel: the list of devices is empty");
  for (const Device device : devices) {
    devices_.push_back(resolve(device));
    if (std::ranges::count(devices_, devices_.back()) > 1) {
      fail("DataParallel: {} is listed twice", devices_.back());
    }
    if (!modules_.emplace_back(make())) fail("DataParallel: make() returned null");
  }
  followers_ = std::make_shared<Followers>(modules_, devices_);
}

void Replicas::merge_buffers_before(DistributedDataParallel& ddp) {
  ddp.synchronizer_->before_synchronising([followers = followers_] { followers->merge_buffers(); });
}

Replicas::Forward::Forward(Replicas& replicas, const std::vector<Tensors>& batch)
    : replicas_(replicas) {
  const std::int64_t length = batch_length(batch).value_or(0);
  const auto parts = std::clamp<std::int64_t>(length, 1, std::ssize(replicas.devices_));
  devices_.assign(replicas.devices_.begin(), replicas.devices_.begin() + parts);
  for (std::int64_t part = 0; part < parts; ++part) {
    rows_.push_back(even_part(length, parts, part).length());
  }

  // Catching up is no part of a checkpoint's segment: its second run must find the replicas as the
  // first did, not as they were before.
  if (Recomputation::is_second_run()) return;
  const Recomputation::Pause unseen;
  if (!is_grad_enabled() || !replicas.module(0).is_training()) replicas.followers_->merge_buffers();
  replicas.followers_->follow();
  if (replicas.modules_.size() == 1) return;
  const std::vector<bool> modes = ModuleAccess::modes(replicas.module(0));
  for (const auto& module : replicas.modules_) ModuleAccess::set_modes(*module, modes);
}

Tensors Replicas::Forward::copy(const Tensor& tensor) const {
  Tensors copies;
  for (const Device device : devices_)
    copies.push_back(tensor.defined() ? tensor.to(device) : tensor);
  return copies;
}

Tensors Replicas::Forward::scatter(const Tensor& tensor) const {
  if (!has_rows(tensor) || devices_.size() == 1) return copy(tensor);
  return scatter_with_sizes(tensor, devices_, rows_);
}

std::vector<Tensors> Replicas::Forward::scatter(const Tensors& tensors) const {
  std::vector<Tensors> lists(devices_.size());
  for (const Tensor& tensor : tensors) {
    const Tensors parts = scatter(tensor);
    for (std::size_t part = 0; part < parts.size(); ++part) lists[part].push_back(parts[part]);
  }
  return lists;
}

void Replicas::Forward::run(const std::function<void(std::size_t)>& run_replica) {
  Interleaving interleaving;
  for (std::size_t replica = 0; replica < devices_.size(); ++replica) {
    interleaving.begin_branch();
    run_replica(replica);
  }
  if (Recomputation::is_second_run()) return;
  replicas_.followers_->note_forward(devices_.size());
  if (!is_grad_enabled()) replicas_.followers_->merge_buffers();  // No backward will come to do it.
}

Tensor Replicas::Forward::gather(const Tensors& parts) const {
  if (std::ranges::none_of(parts, &Tensor::defined)) return {};
  if (parts.size() == 1 && has_rows(parts[0])) return parts[0].to(devices_[0]);
  return lockstep::gather(parts, devices_[0]);
}

Tensors Replicas::Forward::gather(const std::vector<Tensors>& lists) const {
  std::vector<Tensors> columns(lists[0].size());
  for (const Tensors& list : lists) {
    if (list.size() != columns.size()) {
      fail("DataParallel: one replica returned {} tensors and another {}", columns.size(),
           list.size());
    }
    for (std::size_t place = 0; place < list.size(); ++place) columns[place].push_back(list[place]);
  }
  Tensors joined;
  for (const Tensors& column : columns) joined.push_back(gather(column));
  return joined;
}

}  // namespace lockstep::detail
