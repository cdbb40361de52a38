// Replaces MLX's header, which calls built-ins of Apple's compiler. <metal_math> has the functions for bfloat.
