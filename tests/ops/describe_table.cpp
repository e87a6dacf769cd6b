// Prints the table of ops for make_fixture.py: one line of JSON for each case.
#include <fmt/format.h>

#include "ops/table.h"

int main() {
  using namespace lockstep;
  for (const test::Row& row : test::op_table()) {
    for (const test::Case& recipes : row.cases) {
      std::vector<std::string> inputs;
      for (const Tensor& input : test::make_inputs(recipes)) {
        inputs.push_back(fmt::format(R"(["{}", {}, {}, [{}]])", to_string(input.dtype()),
                                     to_string(input.shape()), input.requires_grad(),
                                     fmt::join(input.to_vector<double>(), ", ")));
      }
      fmt::print("[\"{}\", \"{}\", [{}]]\n", row.name, row.in_pytorch, fmt::join(inputs, ", "));
    }
  }
}
