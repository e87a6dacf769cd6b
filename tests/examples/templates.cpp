// Instantiates each template of the public headers that calls into lockstep::detail.
#include <lockstep/lockstep.h>

using namespace lockstep;

template class lockstep::optim::Sharded<optim::AdamW>;

int main() {
  DataParallel<nn::Linear> parallel([] { return std::make_unique<nn::Linear>(2, 3); }, {Device()});
  parallel.forward(ones({4, 2})).sum().backward();
}
