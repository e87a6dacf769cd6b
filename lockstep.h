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
#include <lockstep/autograd/checkpoint.h>
#include <lockstep/autograd/factories.h>
#include <lockstep/autograd/function.h>
#include <lockstep/autograd/grad.h>
#include <lockstep/autograd/grad_mode.h>
#include <lockstep/autograd/gradcheck.h>
#include <lockstep/autograd/inspect.h>
#include <lockstep/autograd/ops.h>
#include <lockstep/autograd/tensor.h>
#include <lockstep/comm/group.h>
#include <lockstep/nn/clip.h>
#include <lockstep/nn/init.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/module.h>
#include <lockstep/nn/optimizer.h>
#include <lockstep/nn/schedule.h>
