// Batches, and the datasets that are made of another dataset or of a function.
#include <fmt/format.h>

#include <lockstep/array/core/format.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/train/core/samples.h>
#include <lockstep/train/samples.h>

namespace lockstep::train {
namespace {

class Subset final : public Dataset {
 public:
  Subset(std::shared_ptr<const Dataset> whole, std::int64_t begin, std::int64_t end)
      : whole_(std::move(whole)), begin_(begin), size_(end - begin) {}

  std::int64_t size() const override { return size_; }
  bool has_empty_batches() const override { return whole_->has_empty_batches(); }

  Batch batch(std::span<const std::int64_t> indices) const override {
    detail::require_samples(indices, size_);
    std::vector<std::int64_t> in_whole(indices.begin(), indices.end());
    for (std::int64_t& index : in_whole) index += begin_;
    return whole_->batch(in_whole);
  }

 private:
  std::shared_ptr<const Dataset> whole_;
  std::int64_t begin_;
  std::int64_t size_;
};

class SampleDataset final : public Dataset {
 public:
  SampleDataset(std::int64_t size, std::function<NamedTensors(std::int64_t)> sample,
                Collate collate)
      : size_(size), sample_(std::move(sample)), collate_(std::move(collate)) {}

  std::int64_t size() const override { return size_; }
  bool has_empty_batches() const override { return !collate_; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    detail::require_samples(indices, size_);
    if (indices.empty()) return collate_ ? Batch() : empty_batch();
    std::vector<NamedTensors> samples;
    for (const std::int64_t index : indices) samples.push_back(sample_(index));
    return Batch::of(collate_ ? collate_(samples) : stacked(samples, indices), std::ssize(indices));
  }

 private:
  /// Its shapes and dtypes come from the first sample.
  Batch empty_batch() const {
    NamedTensors tensors = sample_(0);
    for (auto& [name, tensor] : tensors) tensor = tensor.unsqueeze(0).slice(0, 0, 0);
    return Batch::of(std::move(tensors), 0);
  }

  static std::string described(const NamedTensors& sample) {
    std::vector<std::string> each;
    for (const auto& [name, tensor] : sample)
      each.push_back(fmt::format("'{}' {}", name, tensor.shape()));
    return fmt::format("{}", fmt::join(each, ", "));
  }

  static NamedTensors stacked(const std::vector<NamedTensors>& samples,
                              std::span<const std::int64_t> indices) {
    const std::string first = described(samples[0]);
    for (std::size_t place = 1; place < samples.size(); ++place) {
      if (described(samples[place]) == first) continue;
      detail::fail(
          "Dataset: sample {} has {}, but sample {} has {}. Samples that differ need a collate "
          "function",
          indices[0], first, indices[place], described(samples[place]));
    }
    NamedTensors joined;
    for (const auto& [name, tensor] : samples[0]) {
      Tensors layers;
      for (const NamedTensors& sample : samples) layers.push_back(sample.at(name));
      joined[name] = stack(layers);
    }
    return joined;
  }

  std::int64_t size_;
  std::function<NamedTensors(std::int64_t)> sample_;
  Collate collate_;
};

}  // namespace

Batch Batch::of(NamedTensors tensors, std::int64_t size) {
  const auto take = [&](const char* name) {
    const auto entry = tensors.extract(name);
    return entry ? entry.mapped() : Tensor();
  };
  Batch batch{take("inputs"), take("targets"), size};
  batch.others = std::move(tensors);
  return batch;
}

const Tensor& Batch::operator[](const std::string& name) const {
  if (name == "inputs" && inputs.defined()) return inputs;
  if (name == "targets" && targets.defined()) return targets;
  if (const auto found = others.find(name); found != others.end()) return found->second;
  std::string names =
      std::string(inputs.defined() ? " 'inputs'" : "") + (targets.defined() ? " 'targets'" : "");
  for (const auto& [other, tensor] : others) names += fmt::format(" '{}'", other);
  detail::fail("Batch: it has no '{}'. It has{}", name, names.empty() ? " no tensors" : names);
}

std::shared_ptr<Dataset> subset(std::shared_ptr<const Dataset> whole, std::int64_t begin,
                                std::int64_t end) {
  if (!whole) detail::fail("subset: the dataset is null");
  if (begin < 0 || begin >= end || end > whole->size()) {
    detail::fail("subset: there are no samples from {} up to {} among {}", begin, end,
                 whole->size());
  }
  return std::make_shared<Subset>(std::move(whole), begin, end);
}

std::shared_ptr<Dataset> make_sample_dataset(std::int64_t size,
                                             std::function<NamedTensors(std::int64_t)> sample,
                                             Collate collate) {
  if (size < 1 || !sample)
    detail::fail("make_sample_dataset: needs a function and a positive size, not {}", size);
  return std::make_shared<SampleDataset>(size, std::move(sample), std::move(collate));
}

}  // namespace lockstep::train
