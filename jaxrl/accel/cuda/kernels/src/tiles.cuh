// What all matrix products share.
//
// Products have float16 operands and float32 sums. Matrices are handled in blocks of 8 x 8, of which
// a lane holds two neighbours: in row ROW, at COLUMN and COLUMN + 1.
#define ROW (LANE / 4)
#define COLUMN (LANE % 4 * 2)

constexpr float NORM_EPSILON = 1e-6f;

// `place` is an index into the flat weights, or -1 for padding.
INLINE float read_weight(const float* weights, int place) {
  // No branch, so that many loads are under way at once.
  return from_word<float>(to_word(weights[Word(larger(place, 0))]) & ~Word(place >> 31));
}

// float16 ends at 65,504, so operands are multiplied by powers of two, which is exact.
INLINE int exponent_of(float x) { return larger(-100, smaller(int(to_word(x) >> 23 & 255) - 127, 126)); }
INLINE float power_of_two(int exponent) { return from_word<float>(Word(exponent + 127) << 23); }

INLINE float warp_sum(float x) {
  UNROLL for (int mask = 16; mask; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

struct Square { Pair block[4]; };

// Which of a square's blocks comes second. A tensor core wants its operands in consecutive registers.
enum Order { DOWN_FIRST, ACROSS_FIRST };

// The 2 x 2 blocks at `corner`. Where there is only one block `down` or `across`, it is read twice.
template <bool TRANSPOSE, Order ORDER = DOWN_FIRST>
INLINE Square load_square(const Half* corner, int stride, bool down, bool across) {
  const int second = LANE / 8 % 2, third = LANE / 16;
  const int row = LANE % 8 + 8 * down * (ORDER == DOWN_FIRST ? second : third);
  Square square;
  ldmatrix<TRANSPOSE>(square.block, corner + opaque(row * stride + 8 * across * (ORDER == DOWN_FIRST ? third : second)));
  return square;
}
