#include "devices.h"

#include <cstdio>
#include <cstdlib>
#include <set>
#include <utility>

#include "errors.h"

namespace cuda_host {
namespace {

struct Machine {
  std::recursive_mutex mutex;
  std::set<std::pair<int, int>> peer_access;
};

thread_local int device_of_thread = 0;

int device_count() {
  static const char* const count = std::getenv("CUDA_HOST_DEVICES");
  return count != nullptr ? std::atoi(count) : 2;
}

cudaError_t check_device(int device) {
  if (device >= 0 && device < device_count()) return cudaSuccess;
  return refuse(cudaErrorInvalidDevice, "there is no GPU {}", device);
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_devices() {
  return std::unique_lock(immortal<Machine>().mutex);
}

int current_device() { return device_of_thread; }

bool can_reach(int device, int owner) {
  return device == owner || immortal<Machine>().peer_access.contains({device, owner});
}

}  // namespace cuda_host

using namespace cuda_host;

cudaError_t cudaGetDeviceCount(int* count) {
  if (device_count() == 0) return record_error(cudaErrorNoDevice);
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = check_device(device)) return error;
  device_of_thread = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  *properties = {"Host stand-in", {"cuda_host"}, device_capacity, 8, 0, 2};
  properties->uuid.bytes[15] = static_cast<char>(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  std::snprintf(id, length, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  if (const cudaError_t error = check_device(device)) return error;
  if (const cudaError_t error = check_device(peer)) return error;
  *can = device != peer ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  if (const cudaError_t error = check_device(peer)) return error;
  if (peer == current_device()) return refuse(cudaErrorInvalidDevice, "a GPU is not its own peer");
  if (flags != 0) return refuse(cudaErrorInvalidValue, "peer access takes no flags");
  const auto lock = lock_devices();
  const bool is_new = immortal<Machine>().peer_access.emplace(current_device(), peer).second;
  return is_new ? cudaSuccess : record_error(cudaErrorPeerAccessAlreadyEnabled);
}
