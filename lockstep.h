// All of Lockstep's public interface.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/array/error.h>
#include <lockstep/array/files/idx.h>
#include <lockstep/array/files/npy.h>
#include <lockstep/array/files/safetensors.h>
#include <lockstep/array/memory.h>
#include <lockstep/array/random.h>
#include <lockstep/array/threads.h>
#include <lockstep/comm/group.h>
