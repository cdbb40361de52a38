// Replaces MLX's header, which overloads on address spaces. This is only as much as utils.h needs to compile.
#pragma once

template <class T>
struct complex_t {
  T real, imag;
  constexpr complex_t(T real = 0, T imag = 0) : real(real), imag(imag) {}
};

using complex64_t = complex_t<float>;
