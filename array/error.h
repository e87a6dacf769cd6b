#pragma once

#include <lockstep/base/error.h>
