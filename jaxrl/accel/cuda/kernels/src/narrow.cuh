// A small MLP's forward pass, by one warp on M tiles of 16 rows. Activations stay in its registers.
//
// Every hidden layer is padded to H units. Those stay at zero, because their weights are zero and both
// activations keep a zero.
//
// Needs M, IN, H (a multiple of 16), DEPTH, OUT (a tower's outputs, at most H), RELU, LAYER_NORM,
// WIDTH_0 to WIDTH_2 (the true widths) and WEIGHTS (the length of the flat vector).

constexpr int IN_BLOCKS = (IN + 7) / 8, H_BLOCKS = H / 8, OUT_BLOCKS = (OUT + 7) / 8;
// A row of an odd number of blocks keeps ldmatrix free of bank conflicts.
constexpr int IN_STRIDE = 8 * (IN_BLOCKS | 1), STRIDE = H + 8, OUT_STRIDE = 8 * (OUT_BLOCKS | 1);
constexpr int VECTORS = (DEPTH + 1 + 2 * DEPTH * LAYER_NORM + 1) / 2 * 2;
constexpr int MATRIX_NUMBERS = H * IN_STRIDE + ((DEPTH - 1) * H + 8 * OUT_BLOCKS) * STRIDE;
constexpr int TOWER_NUMBERS = MATRIX_NUMBERS + VECTORS * H;
// Without tanh or a norm, hidden layers are as large as the inputs, and are scaled like them.
constexpr bool UNBOUNDED = RELU && !LAYER_NORM;

// Layer DEPTH is the head. A matrix has a row for each of its outputs.
struct Tower {
  Half matrices[MATRIX_NUMBERS];
  float vectors[VECTORS][H];  // each layer's bias, then each norm's scale and offset
};
INLINE int matrix_start(int layer) { return layer ? H * IN_STRIDE + (layer - 1) * H * STRIDE : 0; }
INLINE int scale_vector(int layer) { return DEPTH + 1 + 2 * layer; }
INLINE int true_width(int layer) { return layer == 0 ? WIDTH_0 : layer == 1 ? WIDTH_1 : WIDTH_2; }

// `places` has the place of each of the towers' numbers. The whole block takes part, and the caller waits for it.
INLINE void load_towers(Tower* towers, int count, const int* places, const float* weights) {
  constexpr int BATCH = 8;
  weights = opaque(weights);
  for (int t = 0; t < count; t++, places += TOWER_NUMBERS)
    for (int start = 2 * threadIdx.x; start < TOWER_NUMBERS; start += 2 * THREADS * BATCH) {
      float found[BATCH][2];
      EACH(k, BATCH) EACH(e, 2)
        found[k][e] = read_weight(weights, places[smaller(start + 2 * THREADS * k, TOWER_NUMBERS - 2) + e]);
      EACH(k, BATCH) {
        const int at = start + 2 * THREADS * k;
        if (at < MATRIX_NUMBERS) *(Pair*)(towers[t].matrices + at) = pack(found[k][0], found[k][1]);
        float* vector = (float*)towers[t].vectors + (at - MATRIX_NUMBERS);
        if (Word(at - MATRIX_NUMBERS) < VECTORS * H) vector[0] = found[k][0], vector[1] = found[k][1];
      }
    }
}

// The scales of inputs whose largest magnitude has this exponent, and of the hidden layers after them.
struct Scales {
  int exponent;
  INLINE float input() const { return power_of_two(14 - exponent); }
  INLINE float input_unit() const { return power_of_two(exponent - 14); }
  INLINE float hidden() const { return UNBOUNDED ? power_of_two(-larger(exponent, 0)) : 1.f; }
  INLINE float hidden_unit() const { return UNBOUNDED ? power_of_two(larger(exponent, 0)) : 1.f; }
};
struct RowScales { Scales of[M][2]; };  // of a lane's upper and lower row in each tile

template <int BLOCKS> struct Operand { Pair block[M][BLOCKS][2]; };  // upper and lower
template <int BLOCKS> struct Sums { float block[M][BLOCKS][4]; };    // upper pair, lower pair

template <int BLOCKS> INLINE Operand<BLOCKS> load_rows(const Half* rows, int stride) {
  Operand<BLOCKS> x;
  EACH(m, M) UNROLL for (int k = 0; k < BLOCKS; k += 2) {
    const Square square = load_square<false>(rows + 16 * m * stride + 8 * k, stride, true, k + 1 < BLOCKS);
    EACH(i, 4) if (k + i / 2 < BLOCKS) x.block[m][k + i / 2][i % 2] = square.block[i];
  }
  return x;
}

template <int BLOCKS> INLINE void store_rows(Half* rows, int stride, const Operand<BLOCKS>& x) {
  EACH(m, M) EACH(k, BLOCKS) EACH(i, 2)
    *(Pair*)(rows + opaque(ROW * stride + COLUMN) + (16 * m + 8 * i) * stride + 8 * k) = x.block[m][k][i];
}

// One lane's row of COUNT numbers, scaled and padded to whole blocks.
template <int COUNT> INLINE void store_row(Half* row, const float (&x)[COUNT], float scale) {
  struct alignas(16) Eight { Pair pairs[4]; };
  auto at = [&](int i) { return i < COUNT ? x[i < COUNT ? i : 0] * scale : 0.f; };
  EACH(k, (COUNT + 7) / 8) {
    Eight eight;
    EACH(i, 4) eight.pairs[i] = pack(at(8 * k + 2 * i), at(8 * k + 2 * i + 1));
    ((Eight*)row)[k] = eight;
  }
}

// sums += x matrix', which is a layer's product; or, going BACK through the layer, x matrix.
template <bool BACK, int N, int K>
INLINE void multiply(Sums<N>& sums, const Operand<K>& x, const Half* matrix, int stride) {
  UNROLL for (int n = 0; n < N; n += 2) UNROLL for (int k = 0; k < K; k += 2) {
    const bool next_n = n + 1 < N, next_k = k + 1 < K;
    const Square w = BACK ? load_square<true>(matrix + 8 * k * stride + 8 * n, stride, next_k, next_n)
                          : load_square<false, ACROSS_FIRST>(matrix + 8 * n * stride + 8 * k, stride, next_n, next_k);
    EACH(m, M) EACH(j, 1 + next_n) {
      const Pair(&near)[2] = x.block[m][k], (&far)[2] = x.block[m][k + next_k];
      mma(sums.block[m][n + j], near[0], near[1], next_k ? far[0] : 0, next_k ? far[1] : 0,
          w.block[2 * j], next_k ? w.block[2 * j + 1] : 0);
    }
  }
}

// The first layer's result before its norm or activation, in the hidden layers' scale.
INLINE Sums<H_BLOCKS> first_product(const Tower& tower, const Operand<IN_BLOCKS>& x, const RowScales& scales) {
  Sums<H_BLOCKS> z = {};
  multiply<false>(z, x, tower.matrices, IN_STRIDE);
  EACH(m, M) EACH(n, H_BLOCKS) EACH(i, 4) {
    const Scales own = scales.of[m][i / 2];
    z.block[m][n][i] = z.block[m][n][i] * (own.input_unit() * own.hidden()) +
                       tower.vectors[0][8 * n + COLUMN + i % 2] * own.hidden();
  }
  return z;
}

template <int N>
INLINE Sums<N> later_product(const Tower& tower, int layer, const Operand<H_BLOCKS>& h, const RowScales& scales) {
  Sums<N> z;
  EACH(m, M) EACH(n, N) EACH(i, 4)
    z.block[m][n][i] = tower.vectors[layer][8 * n + COLUMN + i % 2] * scales.of[m][i / 2].hidden();
  multiply<false>(z, h, tower.matrices + matrix_start(layer), STRIDE);
  return z;
}

// The mean of `term(block, element)` over the true units of a row, which four lanes share.
template <class Term> INLINE float row_mean(int layer, int lower, Term term) {
  float sum = 0;
  EACH(n, H_BLOCKS) EACH(e, 2) sum += 8 * n + COLUMN + e < true_width(layer) ? term(n, 2 * lower + e) : 0.f;
  sum += shuffle_xor(sum, 1), sum += shuffle_xor(sum, 2);
  return sum * (1.f / true_width(layer));
}

// Gives a row a mean of 0 and a variance of 1. Returns the inverse of its deviation.
INLINE float standardize(float (&z)[H_BLOCKS][4], int layer, int lower) {
  const float mean = row_mean(layer, lower, [&](int n, int i) { return z[n][i]; });
  const float variance = row_mean(layer, lower, [&](int n, int i) { return (z[n][i] - mean) * (z[n][i] - mean); });
  const float inverse = rsqrtf(variance + NORM_EPSILON);
  EACH(n, H_BLOCKS) EACH(e, 2) {
    float& x = z[n][2 * lower + e];
    x = 8 * n + COLUMN + e < true_width(layer) ? (x - mean) * inverse : 0.f;
  }
  return inverse;
}

// With HALVES of 1, only the upper 8 rows of a tile are in use.
template <int HALVES> INLINE Operand<H_BLOCKS> activate(const Tower& tower, int layer, Sums<H_BLOCKS>& z) {
  Operand<H_BLOCKS> h = {};
  EACH(m, M) EACH(lower, HALVES) {
    if (LAYER_NORM) standardize(z.block[m], layer, lower);
    EACH(n, H_BLOCKS) {
      float y[2];
      EACH(e, 2) {
        y[e] = z.block[m][n][2 * lower + e];
        if constexpr (LAYER_NORM) {
          const float(*norm)[H] = tower.vectors + scale_vector(layer);
          y[e] = y[e] * norm[0][8 * n + COLUMN + e] + norm[1][8 * n + COLUMN + e];
        }
        y[e] = RELU ? (y[e] < 0 ? 0.f : y[e]) : fast_tanh(y[e]);  // fmaxf would hide a NaN
      }
      h.block[m][n][lower] = pack(y[0], y[1]);
    }
  }
  return h;
}

// Writes the warp's rows of `out[OUT][stride]`, and shows each hidden layer to `keep(layer, h)`.
template <int HALVES, class Keep>
INLINE void forward(const Tower& tower, const Operand<IN_BLOCKS>& x, const RowScales& scales, float* out,
                    int stride, Keep keep) {
  Operand<H_BLOCKS> h;
  EACH(layer, DEPTH) {
    Sums<H_BLOCKS> z = layer ? later_product<H_BLOCKS>(tower, layer, h, scales) : first_product(tower, x, scales);
    h = activate<HALVES>(tower, layer, z);
    keep(layer, h);
  }
  const Sums<OUT_BLOCKS> z = later_product<OUT_BLOCKS>(tower, DEPTH, h, scales);
  EACH(m, M) EACH(n, OUT_BLOCKS) EACH(i, 2 * HALVES) {
    const int output = 8 * n + COLUMN + i % 2;
    if (output < OUT)
      out[output * stride + 16 * m + i / 2 * 8 + ROW] = z.block[m][n][i] * scales.of[m][i / 2].hidden_unit();
  }
}

// A warp's own shared memory for `evaluate`.
struct alignas(16) Workspace {
  Half x[16 * M][IN_STRIDE];
  Scales scales[16 * M];
  float out[OUT][16 * M + 4];
};

// The outputs of COUNT towers, where each of the first 8 M HALVES lanes has a row of `features`.
// A row has scales of its own, so its result does not depend on its neighbours.
template <int COUNT, int HALVES>
INLINE void evaluate(const Tower* towers, Workspace& space, const Word (&features)[IN], Word (&outputs)[COUNT * OUT]) {
  float x[IN], largest = 0;
  EACH(i, IN) x[i] = from_word<float>(features[i]), largest = fmaxf(largest, fabsf(x[i]));
  if (LANE < 16 * M) {
    const Scales own = space.scales[LANE] = {exponent_of(largest)};
    store_row(space.x[LANE], x, own.input());
  }
  __syncwarp();
  const Operand<IN_BLOCKS> rows = load_rows<IN_BLOCKS>(space.x[0], IN_STRIDE);
  RowScales scales;
  EACH(m, M) EACH(lower, 2) scales.of[m][lower] = space.scales[16 * m + 8 * lower + ROW];
  EACH(t, COUNT) {
    if (t) __syncwarp();
    forward<HALVES>(towers[t], rows, scales, space.out[0], 16 * M + 4, [](int, const Operand<H_BLOCKS>&) {});
    __syncwarp();
    EACH(i, OUT) outputs[t * OUT + i] = to_word(space.out[i][LANE % (8 * M * HALVES)]);
  }
}
