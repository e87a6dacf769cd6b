// Tensors for gdb_test.sh to look at.
#include <lockstep/lockstep.h>

void stop_here() {}

int main() {
  using namespace lockstep;
  const Tensor matrix = tensor({1, 2, 3, 4, 5, 6.5}, {2, 3});
  const Tensor turned = matrix.transpose(0, 1).slice(0, 1, 3);
  const Tensor halves = tensor({0.5, -2}, {2}, {Dtype::bfloat16});
  const Tensor many = arange(1000);
  const Tensor nothing;
  const Shape shape = matrix.shape();
  stop_here();
  return shape.size() == 2 ? 0 : 1;
}
