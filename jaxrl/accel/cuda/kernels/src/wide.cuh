// A network's forward pass by a whole block, on ROWS rows, for layers too wide for one warp's registers.
//
// Activations lie in shared memory. The weights stay in device memory, as float16 tiles in the order in
// which a warp reads them, and stream through the cache. Each layer has two phases with a barrier after
// each: the warps divide a product by units and leave it in `z`, then divide its rows and activate them.
//
// Needs ROWS, RELU, LAYER_NORM, WEIGHTS, the sizes of `Wide`, and a `Dense<i>` for each layer.
#define WARP int(threadIdx.x / 32u)
#define FIRST_ROWS(row, count) NO_UNROLL for (int row = WARP; row < (count); row += WARPS)
#define OWN_ROWS(row) FIRST_ROWS(row, ROWS)

constexpr int WARPS = THREADS / 32;

struct alignas(16) Tile { Pair pairs[4]; };  // a lane's part of 16 inputs by 16 units
struct alignas(8) Two { float first, second; };

struct alignas(16) Wide {
  Half operands[ROWS * OPERAND_COLUMNS];
  float z[ROWS][Z_STRIDE];
  char arenas[WARPS][ARENA];     // for each warp's translated functions
  float units[OPERANDS][ROWS];   // the power of two that a row of an operand is to be multiplied by
  float vectors[VECTOR_NUMBERS]; // biases, and the norms' scales and offsets
  Word out[ROWS][OUT_STRIDE];    // every tower's outputs
  float terms[ROWS][TERMS + 1];
  Word largest[WARPS];
};
static_assert(sizeof(Wide) <= SHARED_BYTES);

// A float16 matrix of ROWS rows in shared memory. Its WIDTH is a multiple of 16.
template <int NUMBER, int START, int COLUMNS> struct Matrix {
  static constexpr int WIDTH = COLUMNS, STRIDE = WIDTH + 8;
  static INLINE Half* row(Wide& s, int row) { return s.operands + START * ROWS + row * STRIDE; }
  static INLINE float& unit(Wide& s, int row) { return s.units[NUMBER][row]; }
};
using Input = Dense<0>::From;

INLINE Half narrowed(float x) { return Half(pack(x, 0)); }

// The caller waits for it.
INLINE void load_vectors(Wide& s, const int* places, const float* weights) {
  for (int i = threadIdx.x; i < VECTOR_NUMBERS; i += THREADS) s.vectors[i] = read_weight(weights, places[i]);
}

// The largest `x` of any thread. It holds a barrier, and another must come before its next call.
INLINE Word block_max(Wide& s, Word x) {
  x = warp_max(x);
  if (LANE == 0) s.largest[WARP] = x;
  __syncthreads();
  return warp_max(s.largest[LANE % WARPS]);
}

// Where `Features` stores its result: scaled, in a row of the input. It also notes a lane's largest number.
struct Scaled { Half* row; float scale, *largest; };
template <class L> INLINE void store(Scaled to, int i, float x) {
  to.row[i] = narrowed(x * to.scale), *to.largest = fmaxf(*to.largest, fabsf(x));
}

// A warp makes a row of the input from an observation in its own type, or of zeros if it is not `real`.
//
// The first scale suits a largest number from 2^-6 to 2^8. Only a row outside that range is made again.
template <class Features, class... Source>
INLINE void observe(Wide& s, const Features& features, int row, bool real, Source... source) {
  Half* x = Input::row(s, row);
  int exponent = 7;
  NO_UNROLL for (int turn = 0; turn < 2; turn++) {
    float largest = 0;
    if (real) features(s.arenas[WARP], source..., Scaled{x, power_of_two(14 - exponent), &largest});
    const int found = exponent_of(from_word<float>(warp_max(to_word(largest))));
    if (Word(exponent - found) < 14) break;
    exponent = found;
  }
  for (int i = (real ? Features::RESULTS : 0) + LANE; i < Input::WIDTH; i += 32) x[i] = 0;
  if (LANE == 0) Input::unit(s, row) = power_of_two(exponent - 14);
}

// A warp's row of WIDTH numbers, of which a lane has every 32nd.
template <int WIDTH> struct Spread {
  static constexpr int COUNT = (WIDTH + 31) / 32;
  float own[COUNT];
  // `value(k, column)` in the first `units` columns, and then zeros.
  template <class Value> INLINE void set(int units, Value value) {
    EACH(k, COUNT) own[k] = 32 * k + LANE < units ? value(k, 32 * k + LANE) : 0.f;
  }
  template <class Use> INLINE void each(Use use) const {
    EACH(k, COUNT) if (32 * k + LANE < WIDTH) use(32 * k + LANE, own[k]);
  }
  INLINE float sum() const {
    float sum = 0;
    EACH(k, COUNT) sum += own[k];
    return warp_sum(sum);
  }
  INLINE float dot(const Spread& other) const {
    float sum = 0;
    EACH(k, COUNT) sum += own[k] * other.own[k];
    return warp_sum(sum);
  }
  // Stores it in the scale of its largest number, or of 1 if that is larger.
  template <class To> INLINE void put(Wide& s, int row) const {
    float largest = 1;
    EACH(k, COUNT) largest = fmaxf(largest, fabsf(own[k]));
    const int exponent = exponent_of(from_word<float>(warp_max(to_word(largest))));
    each([&](int column, float x) { To::row(s, row)[column] = narrowed(x * power_of_two(14 - exponent)); });
    if (LANE == 0) To::unit(s, row) = power_of_two(exponent - 14);
  }
};

// The most tiles of 16 rows that a warp can take at once while all warps have work.
INLINE constexpr int tiles_at_once(int strips, int rows) {
  int tiles = rows / 16 < 4 ? rows / 16 : 4;
  while (tiles > 1 && strips * (rows / 16 / tiles) < WARPS) tiles /= 2;
  return tiles;
}

// The product of X's first COUNT rows and a matrix of UNITS columns. Calls `use(row, column, two)` for every even column.
template <class X, int UNITS, int COUNT = ROWS, class Use> INLINE void multiply(Wide& s, const Half* matrix, Use use) {
  constexpr int STRIPS = UNITS / 16, DEPTH = X::WIDTH / 16, M = tiles_at_once(STRIPS, COUNT), BATCH = M > 2 ? 4 : 8;
  NO_UNROLL for (int job = WARP; job < STRIPS * (COUNT / 16 / M); job += WARPS) {
    const int strip = job % STRIPS, first_row = job / STRIPS * 16 * M;
    const Tile* tiles = (const Tile*)matrix + strip * DEPTH * 32 + LANE;
    float sums[M][2][4] = {};
    NO_UNROLL for (int start = 0; start < DEPTH; start += BATCH) {
      Tile w[BATCH];  // all under way at once
      EACH(k, BATCH) if (k < DEPTH) w[k] = tiles[32 * smaller(start + k, DEPTH - 1)];
      EACH(k, BATCH) if (k < DEPTH && start + k < DEPTH) EACH(m, M) {
        const Square x = load_square<false>(X::row(s, first_row + 16 * m) + 16 * (start + k), X::STRIDE, true, true);
        EACH(j, 2) mma(sums[m][j], x.block[0], x.block[1], x.block[2], x.block[3], w[k].pairs[2 * j], w[k].pairs[2 * j + 1]);
      }
    }
    EACH(m, M) EACH(j, 2) EACH(lower, 2)
      use(first_row + 16 * m + 8 * lower + ROW, 16 * strip + 8 * j + COLUMN, Two{sums[m][j][2 * lower], sums[m][j][2 * lower + 1]});
  }
}

// Leaves a layer's product plus its bias in `z`, from the column `first` on. The caller waits for it.
template <class D, int COUNT> INLINE void affine(Wide& s, const Half* matrices, int first) {
  multiply<typename D::From, D::PADDED, COUNT>(s, matrices + D::MATRIX, [&](int row, int column, Two sums) {
    const float unit = D::From::unit(s, row), *bias = s.vectors + D::VECTOR + column;
    *(Two*)&s.z[row][first + column] = {sums.first * unit + bias[0], sums.second * unit + bias[1]};
  });
}

// With KEEP, a layer norm leaves what its gradient needs: its standardised rows, and their inverse deviations.
template <class D, bool KEEP> INLINE void activate(Wide& s, int row) {
  Spread<D::PADDED> y;
  y.set(D::UNITS, [&](int, int column) { return s.z[row][column]; });
  if constexpr (LAYER_NORM) {
    const float mean = y.sum() * (1.f / D::UNITS), *scale = s.vectors + D::VECTOR + D::PADDED, *offset = scale + D::PADDED;
    y.set(D::UNITS, [&](int k, int) { return y.own[k] - mean; });
    const float inverse = rsqrtf(y.dot(y) * (1.f / D::UNITS) + NORM_EPSILON);
    if constexpr (KEEP) {
      y.each([&](int column, float x) { D::Standard::row(s, row)[column] = narrowed(x * inverse); });
      if (LANE == 0) D::Standard::unit(s, row) = inverse;
    }
    y.set(D::UNITS, [&](int k, int column) { return y.own[k] * inverse * scale[column] + offset[column]; });
  }
  // fmaxf would hide a NaN.
  y.set(D::UNITS, [&](int k, int) { return RELU ? (y.own[k] < 0 ? 0.f : y.own[k]) : fast_tanh(y.own[k]); });
  y.template put<typename D::To>(s, row);
}

struct NoCore {};

// The layers from number I on, for the first COUNT rows of the input. It ends with a barrier, and `out` is then filled.
// A recurrent core is two layers, on its input and on its state, and `core` does the rest of its work.
template <bool KEEP, int COUNT = ROWS, int I = 0, class Core = NoCore>
INLINE void forward(Wide& s, const Half* matrices, const Core& core = {}) {
  if constexpr (I < LAYERS) {
    using D = Dense<I>;
    affine<D, COUNT>(s, matrices, D::ROLE == FROM_STATE ? D::PADDED : 0);
    if constexpr (D::ROLE != FROM_INPUT) {
      __syncthreads();
      FIRST_ROWS(row, COUNT) {
        if constexpr (D::ROLE == HIDDEN) activate<D, KEEP>(s, row);
        else if constexpr (D::ROLE == FROM_STATE) core.template advance<D>(s, row);
        else for (int i = LANE; i < D::UNITS; i += 32) s.out[row][D::OUTPUT + i] = to_word(s.z[row][i]);
      }
      __syncthreads();
    }
    forward<KEEP, COUNT, I + 1>(s, matrices, core);
  }
}
