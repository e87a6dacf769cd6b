// Data parallelism inside one process: a replica of the module on each device. The first is the
// primary, which the optimizer updates and the Reducer wraps.
#include <algorithm>
#include <optional>
#include <span>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/autograd/engine/node.h>
#include <lockstep/autograd/engine/recomputation.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/ops/support.h>
#include <lockstep/autograd/scatter_gather.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/nccl/replica_sum.h>
#include <lockstep/nn/core/module_access.h>
#include <lockstep/reducer/ddp.h>
#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/fully_sharded.h>
#include <lockstep/reducer/replicas.h>

namespace lockstep::detail {
namespace {

/// Forward gives a parameter's copies on the other devices, and backward sums their gradients.
class Replicate final : public Builtin {
 public:
  explicit Replicate(Tensors copies) : Builtin("Replicate"), copies_(std::move(copies)) {
    node_of(*this).is_urgent = true;  // A bucket is waiting for it.
  }

  Tensors forward(const Tensors& /*inputs*/) override { return std::move(copies_); }

  Tensors backward(const Tensors& grads) override {
    const Device home = input_spec(0).device;
    if (!is_grad_enabled()) {
      return {Tensor(sum_across_devices(std::vector<Array>(grads.begin(), grads.end()), home))};
    }
    Tensor sum = grads[0].to(home);
    for (const Tensor& term : std::span(grads).subspan(1)) sum = sum + term.to(home);
    return {sum};
  }

 private:
  Tensors copies_;
};

void require_alike(const std::vector<nn::NamedTensor>& first,
                   const std::vector<nn::NamedTensor>& other) {
  const auto text = [](const std::vector<nn::NamedTensor>& all, std::size_t index) {
    if (index >= all.size()) return std::string("nothing more");
    const auto& [name, tensor] = all[index];
    return fmt::format("'{}' ({} {})", name, tensor.dtype(), tensor.shape());
  };
  for (std::size_t index = 0; index < std::max(first.size(), other.size()); ++index) {
    if (text(first, index) != text(other, index)) {
      fail("DataParallel: make() gave different modules: where one has {}, another has {}",
           text(first, index), text(other, index));
    }
    if (first[index].tensor.is_same(other[index].tensor)) {
      fail(
          "DataParallel: make() gave two modules the very same {}; each needs a clone() of its own",
          text(first, index));
    }
  }
}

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

/// Keeps the parameters and buffers of a process's other replicas equal to those of its first.
///
/// A copy of a parameter is no leaf: its history leads to the primary's. So the engine's dependency
/// count covers all the replicas, and the Reducer, hooks and grad() see one gradient, the whole
/// one.
class ReplicaSync {
 public:
  /// Moves each module to its device. The first is the primary.
  ReplicaSync(std::span<const std::unique_ptr<nn::Module>>, std::span<const Device>);

  /// Before a forward pass: copies what has changed in the primary, and nothing else.
  void update_copies();
  /// After it: what changed meanwhile is each replica's own doing, and must not be copied.
  void note_forward(std::size_t replicas_that_ran);
  /// Combines in the primary the buffers that any replica changed, each by its BufferSync and over
  /// the replicas that ran. The next update_copies() spreads them, and the primary's other buffers.
  void merge_buffers();

 private:
  /// One tensor, in every replica.
  struct Replicated {
    bool primary_has_changed() const;
    void broadcast();

    Tensor primary;
    Tensors copies;
    std::optional<std::uint64_t> version_copied;
    std::uint64_t versions_merged = 0;  ///< Of a buffer: the sum over all replicas.
    std::optional<nn::BufferSync> sync;
  };

  static void link_gradients(const Replicated&);
  static std::uint64_t sum_of_versions(const Replicated&);

  std::vector<Replicated> parameters_;
  std::vector<Replicated> buffers_;
  std::size_t copies_that_ran_ = 0;  ///< Since the last merge. They are the first ones.
};

ReplicaSync::ReplicaSync(std::span<const std::unique_ptr<nn::Module>> modules,
                         std::span<const Device> devices) {
  const auto match = [&](auto list_tensors) {
    const std::vector<nn::NamedTensor> primarys = std::invoke(list_tensors, modules[0]);
    std::vector<Replicated> matched(modules.size() > 1 ? primarys.size() : 0);
    for (const auto& module : modules.subspan(1)) {
      const std::vector<nn::NamedTensor> own = std::invoke(list_tensors, module);
      require_alike(primarys, own);
      for (std::size_t index = 0; index < own.size(); ++index) {
        matched[index].primary = primarys[index].tensor;
        matched[index].copies.push_back(own[index].tensor.requires_grad_(false));
      }
    }
    return matched;
  };
  parameters_ = match(&nn::Module::named_parameters);
  buffers_ = match(&nn::Module::named_buffers);
  const auto syncs = ModuleAccess::buffer_syncs(*modules[0]);
  for (std::size_t index = 0; index < buffers_.size(); ++index) buffers_[index].sync = syncs[index];
  for (std::size_t index = 0; index < modules.size(); ++index) modules[index]->to(devices[index]);
}

bool ReplicaSync::Replicated::primary_has_changed() const {
  return array_of(primary).version() != version_copied;
}

void ReplicaSync::Replicated::broadcast() {
  for (const Tensor& copy : copies) array_of(copy).copy_(array_of(primary));
  version_copied = array_of(primary).version();
}

void ReplicaSync::link_gradients(const Replicated& tensor) {
  if (tensor.primary.requires_grad() == tensor.copies[0].requires_grad()) return;
  const EnableGrad recording;
  const Tensors outputs = apply<Replicate>({tensor.primary}, tensor.copies);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    set_history(tensor.copies[index], history_of(outputs[index]));
    ++impl_of(tensor.copies[index]).recorded_writes;  // So that its views follow too.
  }
}

std::uint64_t ReplicaSync::sum_of_versions(const Replicated& tensor) {
  std::uint64_t sum = array_of(tensor.primary).version();
  for (const Tensor& copy : tensor.copies) sum += array_of(copy).version();
  return sum;
}

void ReplicaSync::update_copies() {
  for (Replicated& tensor : parameters_) {
    if (tensor.primary_has_changed()) tensor.broadcast();
    link_gradients(tensor);
  }
  for (Replicated& tensor : buffers_) {
    if (!tensor.primary_has_changed()) continue;
    tensor.broadcast();
    tensor.versions_merged = sum_of_versions(tensor);
  }
}

void ReplicaSync::note_forward(std::size_t replicas_that_ran) {
  copies_that_ran_ = std::max(copies_that_ran_, replicas_that_ran - 1);
  for (Replicated& tensor : buffers_) tensor.version_copied = array_of(tensor.primary).version();
}

void ReplicaSync::merge_buffers() {
  using enum nn::BufferSync;
  const std::size_t count = std::exchange(copies_that_ran_, 0);
  for (Replicated& tensor : buffers_) {
    // What the user has written since the forward pass stands.
    if (tensor.primary_has_changed() || sum_of_versions(tensor) == tensor.versions_merged) continue;
    const nn::BufferSync sync = tensor.sync.value_or(rank_zero);
    if (sync == rank_zero || count == 0) {
      tensor.version_copied.reset();  // The primary's values stand.
      continue;
    }
    const NoGrad unrecorded;
    Tensor merged = sync == mean ? tensor.primary.to(Dtype::float64) : tensor.primary;
    for (const Tensor& copy : std::span(tensor.copies).first(count)) {
      const Tensor values = copy.to(merged.device());
      if (sync == mean) merged = merged + values;
      if (sync == min) merged = minimum(merged, values);
      if (sync == max) merged = maximum(merged, values);
    }
    preserve_for_graph(array_of(tensor.primary));
    tensor.primary.copy_(sync == mean ? merged / (count + 1) : merged);
  }
}

Replicas::Replicas(const Make& make, std::vector<Device> devices, const Group& group,
                   const DdpOptions& options)
    : Replicas(
          [&, shards = options.sharding != ParameterSharding::none && devices.size() == 1] {
            std::optional<ShardedConstruction> sharding;
            if (shards) sharding.emplace(group, options);
            return make();
          },
          devices) {}

Replicas::Replicas(const Make& make, std::vector<Device> devices) {
  if (devices.empty()) fail("DataParallel: the list of devices is empty");
  for (const Device device : devices) {
    devices_.push_back(resolve(device));
    if (std::ranges::count(devices_, devices_.back()) > 1) {
      fail("DataParallel: {} is listed twice", devices_.back());
    }
    if (!modules_.emplace_back(make())) fail("DataParallel: make() returned null");
  }
  sync_ = std::make_shared<ReplicaSync>(modules_, devices_);
}

void Replicas::merge_buffers_before(DistributedDataParallel& ddp) {
  if (ddp.synchronizer_->sharding() != ParameterSharding::none && devices_.size() > 1) {
    fail("DataParallel: sharding needs one device for each rank, not {}", devices_.size());
  }
  ddp.synchronizer_->before_synchronising([sync = sync_] { sync->merge_buffers(); });
}

Replicas::Forward::Forward(Replicas& replicas, const std::vector<Tensors>& batch)
    : replicas_(replicas) {
  const std::int64_t length = batch_length(batch).value_or(0);
  const auto parts = std::clamp<std::int64_t>(length, 1, std::ssize(replicas.devices_));
  devices_.assign(replicas.devices_.begin(), replicas.devices_.begin() + parts);
  for (std::int64_t part = 0; part < parts; ++part) {
    rows_.push_back(even_part(length, parts, part).length());
  }

  // Updating the copies is no part of a checkpoint's segment: its second run must find the replicas
  // as the first did, not as they were before.
  if (Recomputation::is_second_run()) return;
  const Recomputation::Pause unseen;
  if (!is_grad_enabled() || !replicas.module(0).is_training()) replicas.sync_->merge_buffers();
  replicas.sync_->update_copies();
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
  replicas_.sync_->note_forward(devices_.size());
  if (!is_grad_enabled()) replicas_.sync_->merge_buffers();  // No backward will come to do it.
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
