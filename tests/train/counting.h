#pragma once

#include <vector>

#include <lockstep/autograd/factories.h>
#include <lockstep/train/dataset.h>

namespace lockstep::train {

/// Sample i has the input [i, 1] and the class 0.
class Counting : public Dataset {
 public:
  explicit Counting(std::int64_t size) : size_(size) {}
  std::int64_t size() const override { return size_; }

  Batch batch(std::span<const std::int64_t> indices) const override {
    std::vector<double> values;
    for (const double index : indices) values.insert(values.end(), {index, 1});
    const std::int64_t count = std::ssize(indices);
    return {tensor(values, {count, 2}), zeros({count}, {.dtype = Dtype::int64}), count};
  }

 private:
  std::int64_t size_;
};

}  // namespace lockstep::train
