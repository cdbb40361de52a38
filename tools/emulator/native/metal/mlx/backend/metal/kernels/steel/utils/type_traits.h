// Replaces MLX's header, which specialises on address spaces.
#pragma once

#include <type_traits>

namespace metal {

using std::is_empty, std::void_t;

template <class T>
using pointer_element_t = std::remove_cv_t<std::remove_pointer_t<T>>;

}  // namespace metal
