// Products of quantized experts with the rows that chose them.
//
// A pair is a row and one of its experts, numbered row * TOP_K + slot. The first pair to name an expert
// computes for all that do, so that the expert's weights are read once.

#define NO_PAIR (-1)
#define OUTPUTS 4  // matrix rows for each SIMD group
#define PACK 32    // codes that a lane reads at once: they fill BITS words exactly, and share a scale
#define PIECE 8    // codes that it unpacks at once, which bounds its registers

// Gives each row's pair with the same expert as `pair`, or NO_PAIR. Returns whether `pair` is the first of them.
// `Chosen` is a pointer whose address space depends on the array's size.
template <int TOP_K, int MAX_ROWS, typename Chosen>
FUNCTION bool find_sharers(Chosen chosen, int rows, int pair, int lane, IN_THREAD int* sharers) {
  if (MAX_ROWS == 1) {
    sharers[0] = pair;
    return true;
  }
  int found = NO_PAIR;  // lane r searches row r
  if (lane < rows) {
    UNROLL for (int slot = 0; slot < TOP_K; slot++) {
      if (chosen[lane * TOP_K + slot] == chosen[pair]) found = lane * TOP_K + slot;
    }
  }
  bool is_first = true;
  UNROLL for (int row = 0; row < MAX_ROWS; row++) {
    sharers[row] = from_lane(found, row);
    if (sharers[row] != NO_PAIR && sharers[row] < pair) is_first = false;
  }
  return is_first;
}

// One code of a pack, which MLX stores as a little-endian run of bits.
// Once the caller's loops are unrolled `index` is a constant, and only the last line is left to run.
template <int BITS>
FUNCTION float code_at(const IN_THREAD uint32_t* words, int index) {
  const int word = index * BITS / 32;
  int shift = index * BITS % 32;
  uint32_t bits = words[word];
  if (shift + BITS > 32) {  // it runs on into the next word
    bits = (bits >> shift) | (words[word + 1] << (32 - shift));
    shift = 0;
  } else if (shift + BITS > 23) {  // it lies above a float's mantissa
    bits >>= 16;
    shift -= 16;
  }
  // Shifts and conversions from integers are slow on GPUs. So the code stays where it is, in the mantissa
  // of a power of two that makes its lowest bit worth 1, and that power is subtracted again.
  const uint32_t mask = ((1u << BITS) - 1u) << shift;
  const uint32_t power = uint32_t(127 + 23 - shift) << 23;
  return float_from_bits((bits & mask) | power) - float_from_bits(power);
}

// One SIMD group multiplies four matrix rows, `first + {0, 1, GAP, GAP + 1}`, by the vector of each sharer.
// Pair p has vector p / PAIRS_PER_VECTOR. Every lane gets sums[row * OUTPUTS + output].
template <typename T, int BITS, int GROUP_SIZE, int COLUMNS, int GAP, int PAIRS_PER_VECTOR, int MAX_ROWS>
FUNCTION void multiply_for_sharers(
    const IN_DEVICE uint32_t* weights,
    const IN_DEVICE T* scales,
    const IN_DEVICE T* biases,
    size_t first,
    const IN_DEVICE T* vectors,
    const IN_THREAD int* sharers,
    int lane,
    IN_THREAD float* sums) {
  constexpr int PACKS = COLUMNS / PACK;
  constexpr int GROUPS = COLUMNS / GROUP_SIZE;
  weights += first * (PACKS * BITS);
  scales += first * GROUPS;
  biases += first * GROUPS;
  UNROLL for (int i = 0; i < MAX_ROWS * OUTPUTS; i++) sums[i] = 0.0f;

  for (int pack = lane; pack < PACKS; pack += LANES) {
    // 1. Read a pack of each matrix row.
    uint32_t words[OUTPUTS * BITS];
    float scale[OUTPUTS];
    float bias[OUTPUTS];
    UNROLL for (int output = 0; output < OUTPUTS; output++) {
      const int matrix_row = output % 2 + output / 2 * GAP;
      const int group = matrix_row * GROUPS + pack / (GROUP_SIZE / PACK);
      scale[output] = float(scales[group]);
      bias[output] = float(biases[group]);
      UNROLL for (int word = 0; word < BITS; word++) {
        words[output * BITS + word] = weights[(matrix_row * PACKS + pack) * BITS + word];
      }
    }

    UNROLL for (int start = 0; start < PACK; start += PIECE) {
      // 2. Unpack a piece of them.
      float unpacked[OUTPUTS * PIECE];
      UNROLL for (int output = 0; output < OUTPUTS; output++) {
        UNROLL for (int i = 0; i < PIECE; i++) {
          const float code = code_at<BITS>(words + output * BITS, start + i);
          unpacked[output * PIECE + i] = multiply_add(code, scale[output], bias[output]);
        }
      }

      // 3. Use it for every row that chose this expert.
      UNROLL for (int row = 0; row < MAX_ROWS; row++) {
        if (sharers[row] == NO_PAIR) continue;
        const IN_DEVICE T* piece = vectors + sharers[row] / PAIRS_PER_VECTOR * COLUMNS + pack * PACK + start;
        UNROLL for (int i = 0; i < PIECE; i++) {
          const float value = float(piece[i]);
          UNROLL for (int output = 0; output < OUTPUTS; output++) {
            const int at = row * OUTPUTS + output;
            sums[at] = multiply_add(value, unpacked[output * PIECE + i], sums[at]);
          }
        }
      }
    }
  }

  UNROLL for (int row = 0; row < MAX_ROWS; row++) {
    if (sharers[row] == NO_PAIR) continue;
    UNROLL for (int output = 0; output < OUTPUTS; output++) {
      sums[row * OUTPUTS + output] = sum_of_lanes(sums[row * OUTPUTS + output]);
    }
  }
}
