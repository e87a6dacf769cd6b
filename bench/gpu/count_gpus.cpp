// Prints how many GPUs Lockstep can use, or fails with the reason why there is none.
#include <iostream>

#include <lockstep/array/device.h>
#include <lockstep/array/error.h>
#include <lockstep/array/gpu.h>

int main() {
  try {
    lockstep::synchronize("cuda:0");
    std::cout << lockstep::cuda_device_count() << '\n';
    return 0;
  } catch (const lockstep::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
