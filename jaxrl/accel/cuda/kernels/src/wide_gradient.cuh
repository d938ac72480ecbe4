// The backward pass of wide.cuh, which adds the gradient of ROWS samples to a block's sums in device memory.
//
// The sums are the matrices' gradients in the order of their tiles, then the vectors', then the TERMS terms.
// The same thread adds to a sum in every pass.
//
// Needs `Loss`, whose result is the outputs' cotangents and then the terms.
constexpr int PASSES = (WIDTH + ROWS - 1) / ROWS, OUTPUTS = Loss::RESULTS - TERMS;
static_assert(ROWS <= THREADS);

struct Sums {
  float* all;
  bool started;  // false in a block's first pass, when they have not been written

  // Adds up `term(row, column)` over the rows, for COUNT sums from `first` on among the vectors'.
  template <int COUNT, class Term> INLINE void add_columns(int first, Term term) const {
    // A warp takes eight columns, with four lanes for each. The last warps start, because the first have the most products.
    NO_UNROLL for (int start = 8 * (WARPS - 1 - WARP); start < COUNT; start += 8 * WARPS) {
      const int column = smaller(start + LANE % 8, COUNT - 1);
      const bool owner = LANE < 8 && start + LANE < COUNT;
      float& kept = all[MATRIX_NUMBERS + first + column];
      const float before = started && owner ? kept : 0.f;
      float sum = 0;
      UNROLL_A_LITTLE for (int row = 0; row < ROWS; row += 4) sum += term(row + LANE / 8, column);
      sum += shuffle_xor(sum, 8), sum += shuffle_xor(sum, 16);
      if (owner) kept = before + sum;
    }
  }

  // Adds the products of a layer's inputs and its cotangents, which lie in D::To as multiples of `unit`.
  template <class D> INLINE void add_matrix(Wide& s, float unit) const {
    using X = typename D::From;
    struct alignas(16) Eight { float x[2][2][2]; };  // by half of the units, half of the inputs, and input
    constexpr int STRIPS = D::PADDED / 16, DEPTH = X::WIDTH / 16, RUN = 4;
    NO_UNROLL for (int job = WARP; job < STRIPS * ((DEPTH + RUN - 1) / RUN); job += WARPS) {
      const int strip = job % STRIPS, start = job / STRIPS * RUN;
      Eight *kept = (Eight*)(all + D::MATRIX) + (strip * DEPTH + start) * 32 + LANE, totals[RUN] = {};
      EACH(n, RUN) if (started && n < DEPTH && start + n < DEPTH) totals[n] = kept[32 * n];  // all under way at once
      Square flow[ROWS / 16];
      EACH(m, ROWS / 16) flow[m] = load_square<true, ACROSS_FIRST>(D::To::row(s, 16 * m) + 16 * strip, D::To::STRIDE, true, true);
      EACH(n, RUN) if (const int k = start + n; n < DEPTH && k < DEPTH) {
        float sums[2][4] = {};
        EACH(m, ROWS / 16) {
          const Square x = load_square<true>(X::row(s, 16 * m) + 16 * k, X::STRIDE, true, true), &a = flow[m];
          EACH(j, 2) mma(sums[j], a.block[0], a.block[1], a.block[2], a.block[3], x.block[2 * j], x.block[2 * j + 1]);
        }
        EACH(j, 2) EACH(i, 4) totals[n].x[i / 2][j][i % 2] += sums[j][i] * unit;
        kept[32 * n] = totals[n];
      }
    }
  }
};

// Takes `z` from the cotangent of a layer norm's result to that of its input. It ends with a barrier.
template <class D> INLINE void through_norm(Wide& s, const Sums& sums) {
  auto standard = [&](int row, int column) { return unpack(D::Standard::row(s, row)[column], 0); };
  sums.add_columns<2 * D::PADDED>(D::VECTOR + D::PADDED, [&](int row, int i) {
    return s.z[row][i % D::PADDED] * (i < D::PADDED ? standard(row, i) : 1.f);
  });
  __syncthreads();
  OWN_ROWS(row) {
    Spread<D::PADDED> flow, x;
    flow.set(D::UNITS, [&](int, int column) { return s.z[row][column] * s.vectors[D::VECTOR + D::PADDED + column]; });
    x.set(D::UNITS, [&](int, int column) { return standard(row, column); });
    const float mean = flow.sum() * (1.f / D::UNITS), along = flow.dot(x) * (1.f / D::UNITS);
    flow.set(D::UNITS, [&](int k, int) { return (flow.own[k] - mean - x.own[k] * along) * D::Standard::unit(s, row); });
    flow.each([&](int column, float value) { s.z[row][column] = value; });
  }
  __syncthreads();
}

// The block divides the rows and the units of a layer.
template <class D, class Action> INLINE void each_cell(Action action) {
  for (int i = threadIdx.x; i < ROWS * D::PADDED; i += THREADS) action(i / D::PADDED, i % D::PADDED);
}

// The gradients of layer I and of all before it. A head takes its cotangent from `out`, and a hidden layer
// from `z`, where the layer after it has left it. It ends with a barrier.
template <int I> INLINE void backward(Wide& s, const Half* matrices, const Sums& sums) {
  using D = Dense<I>;
  using X = typename D::From;
  if constexpr (D::ROLE == HEAD) {
    each_cell<D>([&](int row, int column) { s.z[row][column] = column < D::UNITS ? from_word<float>(s.out[row][D::OUTPUT + column]) : 0.f; });
    __syncthreads();
  } else if constexpr (LAYER_NORM) {
    through_norm<D>(s, sums);
  }
  sums.add_columns<D::PADDED>(D::VECTOR, [&](int row, int column) { return s.z[row][column]; });

  // A sum over rows needs one scale for all. So a row's cotangent takes on the unit of its input, and
  // then replaces the layer's activations, which have been used.
  float largest = 0;
  each_cell<D>([&](int row, int column) { largest = fmaxf(largest, fabsf(s.z[row][column] * X::unit(s, row))); });
  const int exponent = exponent_of(from_word<float>(block_max(s, to_word(largest))));
  const float scale = power_of_two(14 - exponent), unit = power_of_two(exponent - 14);
  each_cell<D>([&](int row, int column) { D::To::row(s, row)[column] = narrowed(s.z[row][column] * X::unit(s, row) * scale); });
  __syncthreads();

  sums.add_matrix<D>(s, unit);
  if constexpr (D::TRANSPOSED >= 0)
    multiply<typename D::To, X::WIDTH>(s, matrices + D::TRANSPOSED, [&](int row, int column, Two flow) {
      const float own = X::unit(s, row), factor = unit * fast_inverse(own);
      auto through = [&](float x, int which) {
        const float h = unpack(*(const Pair*)(X::row(s, row) + column), which) * own;
        return RELU ? (h > 0 ? x * factor : 0.f) : x * factor * (1 - h * h);
      };
      *(Two*)&s.z[row][column] = {through(flow.first, 0), through(flow.second, 1)};
    });
  __syncthreads();
  if constexpr (I > 0) backward<I - 1>(s, matrices, sums);
}

// Each of the first ROWS threads has the `result` of its row's loss, or zeros. It ends with a barrier.
INLINE void add_gradient(Wide& s, const Half* matrices, const Sums& sums, const Word (&result)[Loss::RESULTS]) {
  if (const int row = threadIdx.x; row < ROWS) {
    EACH(i, OUTPUTS) s.out[row][i] = result[i];
    EACH(i, TERMS) s.terms[row][i] = from_word<float>(result[OUTPUTS + i]);
  }
  __syncthreads();
  sums.add_columns<TERMS>(VECTOR_NUMBERS, [&](int row, int i) { return s.terms[row][i]; });
  backward<LAYERS - 1>(s, matrices, sums);
}
