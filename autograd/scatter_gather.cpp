#include <algorithm>

#include <lockstep/autograd/ops/support.h>
#include <lockstep/autograd/scatter_gather.h>

namespace lockstep {

using namespace detail;

namespace {

class Scatter final : public Builtin {
 public:
  Scatter(std::vector<Device> devices, std::vector<std::int64_t> sizes, int dim)
      : Builtin("Scatter"), devices_(std::move(devices)), sizes_(std::move(sizes)), dim_(dim) {
    node_of(*this).is_view = true;  // Of a part that stays on its device.
  }

  Tensors forward(const Tensors& inputs) override {
    Tensors parts = inputs[0].split_with_sizes(sizes_, dim_);
    for (std::size_t part = 0; part < parts.size(); ++part)
      parts[part] = parts[part].to(devices_[part]);
    return parts;
  }

  Tensors backward(const Tensors& grads) override {
    return {gather(grads, input_spec(0).device, dim_)};
  }

 private:
  std::vector<Device> devices_;
  std::vector<std::int64_t> sizes_;
  int dim_;
};

class Gather final : public Builtin {
 public:
  Gather(Device destination, int dim) : Builtin("Gather"), destination_(destination), dim_(dim) {}

  Tensors forward(const Tensors& inputs) override {
    Tensors parts;
    for (const Tensor& part : inputs) {
      origins_.push_back(part.device());
      sizes_.push_back(part.size(dim_));
      parts.push_back(part.to(destination_));
    }
    return {cat(parts, dim_)};
  }

  Tensors backward(const Tensors& grads) override {
    return scatter_with_sizes(grads[0], origins_, sizes_, dim_);
  }

 private:
  Device destination_;
  int dim_;
  std::vector<Device> origins_;
  std::vector<std::int64_t> sizes_;
};

std::int64_t length_to_scatter(const Tensor& whole, const std::vector<Device>& devices, int dim) {
  require_defined("scatter", whole);
  if (devices.empty()) fail("scatter: the list of devices is empty");
  return whole.size(wrap_dim("scatter", dim, whole.shape()));
}

}  // namespace

Tensors scatter_with_sizes(const Tensor& whole, const std::vector<Device>& devices,
                           const std::vector<std::int64_t>& sizes, int dim) {
  length_to_scatter(whole, devices, dim);
  if (sizes.size() != devices.size())
    fail("scatter: {} sizes for {} devices", sizes.size(), devices.size());
  return apply<Scatter>({whole}, devices, sizes, dim);
}

Tensors scatter(const Tensor& whole, const std::vector<Device>& devices, int dim) {
  std::int64_t left = length_to_scatter(whole, devices, dim);
  const std::int64_t part = divide_up(left, std::ssize(devices));
  std::vector<std::int64_t> sizes;
  while (sizes.size() < devices.size() && (left > 0 || part == 0)) {
    left -= sizes.emplace_back(std::min(part, left));
  }
  return scatter_with_sizes(whole, {devices.begin(), devices.begin() + std::ssize(sizes)}, sizes,
                            dim);
}

Tensor gather(const Tensors& parts, Device destination, int dim) {
  if (parts.empty()) fail("gather: needs at least one tensor");
  Tensors joinable = parts;
  for (Tensor& part : joinable) {
    require_defined("gather", part);
    if (part.dim() == 0) part = part.unsqueeze(0);
    const Tensor& first = joinable[0];
    const int along = wrap_dim("gather", dim, first.shape());
    if (part.dtype() != first.dtype() || part.dim() != first.dim() ||
        part.shape().with(along, first.size(along)) != first.shape()) {
      fail("gather: {} {} and {} {} cannot be joined along dimension {}", first.dtype(),
           first.shape(), part.dtype(), part.shape(), dim);
    }
  }
  return apply<Gather>(joinable, destination, dim)[0];
}

}  // namespace lockstep
