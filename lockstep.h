// All of Lockstep's public interface.
#pragma once

#include <lockstep/array/array.h>
#include <lockstep/array/error.h>
#include <lockstep/array/memory.h>
#include <lockstep/array/random.h>
#include <lockstep/array/threads.h>
