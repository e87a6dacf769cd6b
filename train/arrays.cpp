#include <algorithm>
#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/train/arrays.h>

namespace lockstep::train {
namespace {

using detail::fail;

/// An array in memory, read as a MappedArray is.
class HeldArray {
 public:
  explicit HeldArray(const Array& array) : array_(array.to(Device()).contiguous()) {}

  Shape shape() const { return array_.shape(); }

  Array rows(std::span<const std::int64_t> indices) const {
    Array result = Array::empty(shape().with(0, std::ssize(indices)), array_.dtype());
    const auto row_bytes = static_cast<std::int64_t>(array_.nbytes()) / array_.size(0);
    char* out = result.data<char>();
    for (const std::int64_t index : indices) {
      out = std::copy_n(array_.data<char>() + index * row_bytes, row_bytes, out);
    }
    return result;
  }

 private:
  Array array_;
};

template <class Source>
class PairedRows final : public Dataset {
 public:
  PairedRows(Source inputs, Source targets, BatchDtypes dtypes)
      : inputs_(std::move(inputs)), targets_(std::move(targets)), dtypes_(dtypes) {}

  std::int64_t size() const override { return inputs_.shape()[0]; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= size()) fail("Dataset: no sample {} among {}", index, size());
    }
    const Array inputs = inputs_.rows(indices);
    const Array targets = targets_.rows(indices);
    const bool are_classes = !is_floating(targets.dtype()) && targets.dtype() != Dtype::boolean;
    const Dtype usual = are_classes ? Dtype::int64 : targets.dtype();
    return {Tensor(inputs.to(dtypes_.inputs.value_or(inputs.dtype()))),
            Tensor(targets.to(dtypes_.targets.value_or(usual))), std::ssize(indices)};
  }

 private:
  Source inputs_;
  Source targets_;
  BatchDtypes dtypes_;
};

void require_paired_rows(std::string_view inputs_name, const Shape& inputs,
                         std::string_view targets_name, const Shape& targets) {
  for (const auto& [name, shape] : {std::pair{inputs_name, inputs}, {targets_name, targets}}) {
    if (shape.empty() || shape[0] == 0) fail("{}: the shape {} holds no samples", name, shape);
  }
  if (inputs[0] != targets[0]) {
    fail("{}: the shape {} holds {} samples, but the shape {} of {} holds {}", inputs_name, inputs,
         inputs[0], targets, targets_name, targets[0]);
  }
}

detail::MappedArray map_npy(const std::filesystem::path& path) {
  return detail::naming_file(path, [&] {
    detail::InputFile file(path);
    const detail::NpyHeader header = detail::read_npy_header(file);
    return detail::MappedArray(path, std::move(file), header);
  });
}

}  // namespace

std::shared_ptr<Dataset> make_dataset(const Array& inputs, const Array& targets,
                                      BatchDtypes dtypes) {
  if (!inputs.defined() || !targets.defined()) {
    fail("make_dataset: the {} are undefined", inputs.defined() ? "targets" : "inputs");
  }
  require_paired_rows("make_dataset's inputs", inputs.shape(), "its targets", targets.shape());
  return std::make_shared<PairedRows<HeldArray>>(HeldArray(inputs), HeldArray(targets), dtypes);
}

std::shared_ptr<Dataset> load_npy_dataset(const std::filesystem::path& inputs,
                                          const std::filesystem::path& targets,
                                          BatchDtypes dtypes) {
  detail::MappedArray input_rows = map_npy(inputs);
  detail::MappedArray target_rows = map_npy(targets);
  require_paired_rows(inputs.string(), input_rows.shape(), targets.string(), target_rows.shape());
  return std::make_shared<PairedRows<detail::MappedArray>>(std::move(input_rows),
                                                           std::move(target_rows), dtypes);
}

}  // namespace lockstep::train
