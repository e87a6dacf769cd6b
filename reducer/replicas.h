// The part of DataParallel that does not depend on the module's type. Not for use on its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <lockstep/nn/module.h>

namespace lockstep {

class DistributedDataParallel;
class Group;
struct DdpOptions;

namespace detail {

class ReplicaSync;

class Replicas {
 public:
  using Make = std::function<std::unique_ptr<nn::Module>()>;

  Replicas(const Make& make, std::vector<Device>);
  /// For a wrapper of that group, with those options.
  Replicas(const Make& make, std::vector<Device>, const Group&, const DdpOptions&);

  nn::Module& module(std::size_t index) { return *modules_[index]; }
  void merge_buffers_before(DistributedDataParallel&);

  /// One forward pass. A replica for which there is no row takes no part.
  class Forward {
   public:
    Forward(Replicas&, const std::vector<Tensors>& batch);

    // For each replica that takes part.
    Tensors scatter(const Tensor&) const;
    std::vector<Tensors> scatter(const Tensors&) const;
    Tensors copy(const Tensor&) const;
    void run(const std::function<void(std::size_t replica)>&);

    Tensor gather(const Tensors&) const;
    Tensors gather(const std::vector<Tensors>&) const;

   private:
    Replicas& replicas_;
    std::vector<Device> devices_;
    std::vector<std::int64_t> rows_;
  };

 private:
  std::vector<Device> devices_;
  std::vector<std::unique_ptr<nn::Module>> modules_;
  std::shared_ptr<ReplicaSync> sync_;
};

}  // namespace detail
}  // namespace lockstep
