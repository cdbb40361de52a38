// Replaces MLX's header, which overloads on address spaces. Kernels cannot log here.
