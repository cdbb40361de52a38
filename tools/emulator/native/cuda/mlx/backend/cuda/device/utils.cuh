// Stands in for MLX's header, with which every custom kernel starts, for g++.
#pragma once

#include "arguments.h"
#include "cuda_floats.h"
#include "cuda_functions.h"
#include "cuda_threads.h"
#include "mlx/backend/cuda/device/config.h"

namespace mlx::core::cu {

// MLX passes these by value, but a pointer is indexed in the same way.
using Shape = const int32_t*;
using Strides = const int64_t*;

}  // namespace mlx::core::cu
