// Products of quantized experts with the rows that chose them.
//
// A pair is a row and one of its experts, numbered row * TOP_K + slot. The pairs that name one expert are its sharers.
// The first of them computes for all, so that the expert's weights are read once.

#define NO_PAIR (-1)
#define OUTPUTS 4   // matrix rows for each SIMD group
#define PACK 32     // codes that a lane reads at once: they fill BITS words exactly, and share a scale
#define MAX_HELD 6  // sharers whose sums fit in registers

// Returns how many sharers `pair` computes for, which is 0 unless it is the first. Lane s gets sharer s as its `own`.
// `Chosen` is a pointer whose address space depends on the array's size.
template <int TOP_K, int MAX_ROWS, typename Chosen>
FUNCTION int find_sharers(Chosen chosen, int rows, int pair, int lane, IN_THREAD int* own) {
  *own = pair;
  if (MAX_ROWS == 1) return 1;

  int found = NO_PAIR;  // lane r searches row r
  if (lane < rows) {
    UNROLL for (int slot = 0; slot < TOP_K; slot++) {
      if (chosen[lane * TOP_K + slot] == chosen[pair]) found = lane * TOP_K + slot;
    }
  }
  const uint32_t sharing_rows = lanes_where(found != NO_PAIR, lane);
  if (lowest_bit(sharing_rows) != pair / TOP_K) return 0;

  int sharers = 0;
  for (uint32_t remaining = sharing_rows; remaining != 0; remaining &= remaining - 1) {
    const int sharer = from_lane(found, lowest_bit(remaining));
    if (lane == sharers) *own = sharer;
    sharers++;
  }
  return sharers;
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

// Adds the products of a piece of one vector with the same piece of each matrix row.
template <typename T, int PIECE>
FUNCTION void accumulate(const IN_DEVICE T* piece, const IN_THREAD float* unpacked, IN_THREAD float* sums) {
  UNROLL for (int i = 0; i < PIECE; i++) {
    const float value = float(piece[i]);
    UNROLL for (int output = 0; output < OUTPUTS; output++) {
      sums[output] = multiply_add(value, unpacked[output * PIECE + i], sums[output]);
    }
  }
}

// Adds up one sharer's sums over the lanes. Only the lane that `keeps` them stores the totals.
FUNCTION void collect(const IN_THREAD float* sums, bool keeps, IN_THREAD float* totals) {
  UNROLL for (int output = 0; output < OUTPUTS; output++) {
    const float total = sum_of_lanes(sums[output]);
    if (keeps) totals[output] = total;
  }
}

// One SIMD group multiplies four matrix rows, `first + {0, 1, GAP, GAP + 1}`, by the vector of each sharer.
// Pair p has vector p / PAIRS_PER_VECTOR. Lane s gets sharer s's four `totals`.
template <typename T, int BITS, int GROUP_SIZE, int COLUMNS, int GAP, int PAIRS_PER_VECTOR, int MAX_ROWS>
FUNCTION void multiply_for_sharers(
    const IN_DEVICE uint32_t* weights,
    const IN_DEVICE T* scales,
    const IN_DEVICE T* biases,
    size_t first,
    const IN_DEVICE T* vectors,
    int sharers,
    int own,
    int lane,
    IN_THREAD float* totals) {
  constexpr int PACKS = COLUMNS / PACK;
  constexpr int GROUPS = COLUMNS / GROUP_SIZE;
  constexpr int PIECE = MAX_ROWS == 1 ? 8 : 4;  // codes that a lane unpacks at once, which bounds its registers
  weights += first * (PACKS * BITS);
  scales += first * GROUPS;
  biases += first * GROUPS;

  // The first sharers' arrays have constant indices, and so are registers. Few experts have more sharers than those,
  // and the others' arrays are spilled to the stack.
  constexpr int HELD = MAX_ROWS < MAX_HELD ? MAX_ROWS : MAX_HELD;
  const int spilled = MAX_ROWS > HELD ? sharers - HELD : 0;
  const int own_start = own / PAIRS_PER_VECTOR * COLUMNS;
  int held_starts[HELD], spilled_starts[MAX_ROWS];
  float held_sums[HELD * OUTPUTS], spilled_sums[MAX_ROWS * OUTPUTS];
  UNROLL for (int s = 0; s < HELD; s++) held_starts[s] = MAX_ROWS == 1 ? own_start : from_lane(own_start, s);
  UNROLL for (int i = 0; i < HELD * OUTPUTS; i++) held_sums[i] = 0.0f;
  for (int s = 0; s < spilled; s++) spilled_starts[s] = from_lane(own_start, HELD + s);
  for (int i = 0; i < spilled * OUTPUTS; i++) spilled_sums[i] = 0.0f;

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
      const IN_DEVICE T* pieces = vectors + pack * PACK + start;
      UNROLL for (int s = 0; s < HELD; s++) {
        if (s < sharers) accumulate<T, PIECE>(pieces + held_starts[s], unpacked, held_sums + s * OUTPUTS);
      }
      for (int s = 0; s < spilled; s++) {
        accumulate<T, PIECE>(pieces + spilled_starts[s], unpacked, spilled_sums + s * OUTPUTS);
      }
    }
  }

  UNROLL for (int s = 0; s < HELD; s++) {
    if (s < sharers) collect(held_sums + s * OUTPUTS, lane == s, totals);
  }
  for (int s = 0; s < spilled; s++) collect(spilled_sums + s * OUTPUTS, lane == HELD + s, totals);
}
