#include <utility>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/row_source.h>
#include <lockstep/train/arrays.h>
#include <lockstep/train/core/samples.h>

namespace lockstep::train {
namespace {

using detail::fail;

class RowDataset final : public Dataset {
 public:
  RowDataset(std::map<std::string, StoredArray> arrays, BatchDtypes dtypes)
      : arrays_(std::move(arrays)), dtypes_(dtypes) {
    if (arrays_.empty()) fail("make_stored_dataset: needs at least one array");
    for (const auto& [name, array] : arrays_) {
      const Shape shape = array.shape();
      if (shape.empty() || shape[0] == 0)
        fail("{}: the shape {} holds no samples", array.origin(), shape);
    }
    const StoredArray& first = arrays_.begin()->second;
    for (const auto& [name, array] : arrays_) {
      if (array.shape()[0] == first.shape()[0]) continue;
      fail("{}: the shape {} holds {} samples, but the shape {} of {} holds {}", first.origin(),
           first.shape(), first.shape()[0], array.shape(), array.origin(), array.shape()[0]);
    }
  }

  std::int64_t size() const override { return arrays_.begin()->second.shape()[0]; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    detail::require_samples(indices, size());
    NamedTensors tensors;
    for (const auto& [name, array] : arrays_)
      tensors[name] = Tensor(array.rows(indices).to(dtype_for(name, array.dtype())));
    return Batch::of(std::move(tensors), std::ssize(indices));
  }

 private:
  Dtype dtype_for(const std::string& name, Dtype stored) const {
    if (name != "targets") return name == "inputs" ? dtypes_.inputs.value_or(stored) : stored;
    const bool are_classes = !is_floating(stored) && stored != Dtype::boolean;
    return dtypes_.targets.value_or(are_classes ? Dtype::int64 : stored);
  }

  std::map<std::string, StoredArray> arrays_;
  BatchDtypes dtypes_;
};

}  // namespace

std::shared_ptr<Dataset> make_stored_dataset(std::map<std::string, StoredArray> arrays,
                                             BatchDtypes dtypes) {
  return std::make_shared<RowDataset>(std::move(arrays), dtypes);
}

std::shared_ptr<Dataset> make_dataset(const Array& inputs, const Array& targets,
                                      BatchDtypes dtypes) {
  if (!inputs.defined() || !targets.defined()) {
    fail("make_dataset: the {} are undefined", inputs.defined() ? "targets" : "inputs");
  }
  return make_stored_dataset({{"inputs", detail::held_rows("make_dataset's inputs", inputs)},
                              {"targets", detail::held_rows("its targets", targets)}},
                             dtypes);
}

std::shared_ptr<Dataset> load_npy_dataset(const std::filesystem::path& inputs,
                                          const std::filesystem::path& targets,
                                          BatchDtypes dtypes) {
  return make_stored_dataset(
      {{"inputs", detail::mapped_npy_rows(inputs)}, {"targets", detail::mapped_npy_rows(targets)}},
      dtypes);
}

}  // namespace lockstep::train
