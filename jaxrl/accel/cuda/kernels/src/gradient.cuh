// One block's gradient of the loss, over passes of ROWS samples that it gathers by index.
//
// Each tower has four warps. Going forward and backward they divide the rows. For the weights'
// gradients they divide the units into strips of 16, and each sum stays in the register that the
// tensor core left it in: that thread owns the weight. Where there are fewer tiles or strips than
// warps, the spare warps repeat another's work and are left out of the sums.
//
// Needs TOWERS, ROWS, FIELDS (a sample's words: IN inputs, then what `Loss` takes), STEP_WORDS (a
// minibatch's words: its count of samples, then more for `Loss`), TERMS, LINEAR_0 and LINEAR_1 (the
// outputs of each tower that have weights, and not only a bias), and ROOMY (cotangents have shared
// memory of their own, which spares two barriers a layer). Loss's result is the outputs' cotangents,
// then the terms.
#define TOWER int(threadIdx.x / 128u % TOWERS)
#define WARP int(threadIdx.x / 32u % 4u)
#define FIRST_ROW (16 * M * WARP % ROWS)
#define STRIP (WARP % STRIPS)

constexpr int STRIPS = H / 16, ROW_WARPS = ROWS / 16 / M;
constexpr Pair ONES = 0x3c003c00, SIGNS = 0x80008000;
static_assert(THREADS == 128 * TOWERS && STRIPS <= 4 && ROW_WARPS <= 4 && FIELDS % 4 == 0);

// A thread's weights are numbered by slot: each matrix's in turn, then one for every two vectors.
constexpr int HEAD_SLOT = 4 * IN_BLOCKS + (DEPTH - 1) * 4 * H_BLOCKS;
constexpr int VECTOR_SLOT = HEAD_SLOT + 4 * OUT_BLOCKS, SLOTS = VECTOR_SLOT + VECTORS / 2;
INLINE int first_slot(int layer) { return layer ? 4 * IN_BLOCKS + (layer - 1) * 4 * H_BLOCKS : 0; }

// Where among its tower's numbers this thread's weight in a slot lies.
INLINE int position(int slot) {
  if (slot >= VECTOR_SLOT)
    return opaque(LANE % 4 / 2 * H + 16 * STRIP + LANE % 2 * 8 + ROW) + MATRIX_NUMBERS + 2 * (slot - VECTOR_SLOT) * H;
  const int layer = slot < 4 * IN_BLOCKS ? 0 : smaller(1 + (slot - 4 * IN_BLOCKS) / (4 * H_BLOCKS), DEPTH);
  const int stride = layer ? STRIDE : IN_STRIDE;
  // The head has few outputs, so its strips are of inputs.
  const int in_strip = layer < DEPTH ? stride : 1, along_strip = layer < DEPTH ? 1 : stride;
  return opaque(16 * STRIP * in_strip + ROW * stride + COLUMN) + matrix_start(layer) +
         (slot - first_slot(layer)) / 4 * 8 * along_strip + slot % 4 / 2 * 8 * in_strip + slot % 2;
}

struct alignas(16) Pass {
  Tower towers[TOWERS];
  Half layers[TOWERS][ROOMY ? 2 * DEPTH : DEPTH][ROWS][STRIDE];  // activations, then cotangents
  Half x[ROWS][IN_STRIDE];
  Half head[TOWERS][ROWS][OUT_STRIDE];  // the outputs' cotangents
  Word samples[ROWS][FIELDS];
  Word step[STEP_WORDS ? STEP_WORDS : 4];
  float out[TOWERS][OUT][ROWS + 4];
  float norm_sums[TOWERS][LAYER_NORM ? 2 * DEPTH : 1][LAYER_NORM ? 4 * H : 1];  // by vector, warp and unit
  Word largest[TOWERS][DEPTH + 1][4];
  float terms[4][TERMS];  // each warp's sums so far
  Word constants[CONSTANTS];
  bool real[ROWS];  // false for padding, which comes last
};

INLINE float term_sum(const Pass& s, int term) {
  float sum = 0;
  EACH(warp, ROW_WARPS) sum += s.terms[warp][term];
  return sum;
}

INLINE void clear_terms(Pass& s) {
  for (int i = threadIdx.x; i < 4 * TERMS; i += THREADS) ((float*)s.terms)[i] = 0;
}

// What a pass reads from device memory.
struct Fetch {
  const Word *samples, *step;
  int index;  // of this thread's row among the samples, or -1
};

// This thread's row of a pass over a minibatch of WIDTH `indices`. Without GATHERS it is all the samples.
INLINE int row_index(const int* indices, int pass) {
  const int at = pass * ROWS + threadIdx.x;
  return threadIdx.x < ROWS && at < WIDTH ? (GATHERS ? indices[at] : at) : -1;
}

// The pass is there after `await_copies` and a barrier.
INLINE void fetch(Pass& s, const Fetch& from) {
  if (threadIdx.x < ROWS) s.real[threadIdx.x] = from.index >= 0;
  if (from.index >= 0)
    EACH(i, FIELDS / 4) copy_later(s.samples[threadIdx.x] + 4 * i, from.samples + Index(from.index) * FIELDS + 4 * i);
  if (threadIdx.x == THREADS - 1) EACH(i, STEP_WORDS / 4) copy_later(s.step + 4 * i, from.step + 4 * i);
}

// The caller loads the weights, and waits.
INLINE void begin(Pass& s, const Word* constants) {
  clear_terms(s);
  for (int i = threadIdx.x; i < CONSTANTS; i += THREADS) s.constants[i] = constants[i];
}

// The exponent that brings the tower's `largest` cotangent of a layer to between 2 and 4. That leaves
// 14 binary orders of magnitude each way, for the layers below. It holds a barrier.
INLINE int agree_on_exponent(Pass& s, int layer, float largest) {
  Word* all = s.largest[TOWER][layer];
  const Word own = warp_max(to_word(largest));
  if (LANE == 0) all[WARP] = own;
  __syncthreads();
  return exponent_of(from_word<float>(larger(larger(all[0], all[1]), larger(all[2], all[3])))) - 1;
}

// Each lane takes the loss of a row, and shows its terms to `keep(row, terms)`. Returns the largest
// magnitude among the tower's cotangents.
template <class Keep> INLINE float take_loss(Pass& s, float (&cotangents)[OUT], Keep keep) {
  const int row = FIRST_ROW + LANE % (16 * M);
  Word outputs[TOWERS * OUT], result[Loss::RESULTS];
  EACH(i, TOWERS * OUT) outputs[i] = to_word(s.out[i / OUT][i % OUT][row]);
  Loss(s.constants)(outputs, s.samples[row] + IN, s.step, result);
  const bool real = s.real[row];
  if (real) keep(row, result + TOWERS * OUT);
  float largest = 0;
  EACH(i, OUT) {
    cotangents[i] = real ? from_word<float>(TOWER ? result[(TOWERS - 1) * OUT + i] : result[i]) : 0.f;
    largest = fmaxf(largest, fabsf(cotangents[i]));
  }
  // The towers take the terms in turns.
  EACH(k, (TERMS + TOWERS - 1) / TOWERS) {
    const int term = TOWERS * k + TOWER;
    const Word* terms = result + TOWERS * OUT;
    const Word own = TOWER ? terms[smaller(TOWERS * k + 1, TERMS - 1)] : terms[TOWERS * k];
    const float sum = warp_sum(real && LANE < 16 * M ? from_word<float>(own) : 0.f);
    if (LANE == 0 && term < TERMS) s.terms[WARP][term] += sum;
  }
  return largest;
}

INLINE Half* activations(Pass& s, int layer, int row) { return s.layers[TOWER][layer][row]; }
INLINE Half* cotangents_of(Pass& s, int layer, int row) { return s.layers[TOWER][layer + ROOMY * DEPTH][row]; }

// From the cotangent of a layer's activations to that of its product.
INLINE Operand<H_BLOCKS> through_activation(Pass& s, int layer, const Sums<H_BLOCKS>& flow) {
  Operand<H_BLOCKS> result = load_rows<H_BLOCKS>(activations(s, layer, FIRST_ROW), STRIDE);
  EACH(m, M) EACH(n, H_BLOCKS) EACH(lower, 2) {
    const Pair h = result.block[m][n][lower];
    const Pair own = pack(flow.block[m][n][2 * lower], flow.block[m][n][2 * lower + 1]);
    // Adding 0x7fff to a magnitude sets its sign bit unless it is zero.
    const Pair positive = (((h & ~SIGNS) + ~SIGNS & SIGNS) >> 15) * 0xffff;
    result.block[m][n][lower] = RELU ? own & positive : times_tanh_slope(own, h);
  }
  return result;
}

// The same through a layer norm, whose input is computed again. A norm can change the cotangent's size
// a thousandfold, so `unit` is chosen anew. It holds a barrier.
INLINE Operand<H_BLOCKS> through_norm(Pass& s, int layer, Sums<H_BLOCKS>& flow, const RowScales& scales, float& unit) {
  const Tower& tower = s.towers[TOWER];
  Sums<H_BLOCKS> z =
      layer ? later_product<H_BLOCKS>(tower, layer, load_rows<H_BLOCKS>(activations(s, layer - 1, FIRST_ROW), STRIDE), scales)
            : first_product(tower, load_rows<IN_BLOCKS>(s.x[FIRST_ROW], IN_STRIDE), scales);
  float inverse[M][2], largest = 0;
  EACH(m, M) EACH(lower, 2) inverse[m][lower] = standardize(z.block[m], layer, lower);
  Operand<H_BLOCKS> result = load_rows<H_BLOCKS>(activations(s, layer, FIRST_ROW), STRIDE);
  EACH(n, H_BLOCKS) {
    float sums[2][2] = {};  // the gradients of the scale and the offset, in the lane's two columns
    EACH(m, M) EACH(i, 4) {
      float& x = flow.block[m][n][i];
      const float h = unpack(result.block[m][n][i / 2], i % 2);
      x = RELU ? (h > 0 ? x : 0.f) : x * (1 - h * h);
      sums[0][i % 2] += x * z.block[m][n][i], sums[1][i % 2] += x;
      x *= tower.vectors[scale_vector(layer)][8 * n + COLUMN + i % 2];
    }
    // Eight lanes add up four sums. At each exchange a lane keeps half of them.
    const bool offset = LANE & 16, second = LANE & 8;
    float kept[2];
    EACH(e, 2) kept[e] = (offset ? sums[1][e] : sums[0][e]) + shuffle_xor(offset ? sums[0][e] : sums[1][e], 16);
    float sum = (second ? kept[1] : kept[0]) + shuffle_xor(second ? kept[0] : kept[1], 8);
    sum += shuffle_xor(sum, 4);
    s.norm_sums[TOWER][2 * layer + offset][WARP * H + 8 * n + COLUMN + second] = sum * unit;
  }
  EACH(m, M) EACH(lower, 2) {
    float(&x)[H_BLOCKS][4] = flow.block[m], (&standard)[H_BLOCKS][4] = z.block[m];
    const float mean = row_mean(layer, lower, [&](int n, int i) { return x[n][i]; });
    const float along = row_mean(layer, lower, [&](int n, int i) { return x[n][i] * standard[n][i]; });
    EACH(n, H_BLOCKS) UNROLL for (int i = 2 * lower; i < 2 * lower + 2; i++) {
      const bool real = 8 * n + COLUMN + i % 2 < true_width(layer);
      x[n][i] = real ? (x[n][i] - mean - standard[n][i] * along) * inverse[m][lower] : 0.f;
      largest = fmaxf(largest, fabsf(x[n][i]));
    }
  }
  const int exponent = agree_on_exponent(s, layer, largest);
  const float scale = power_of_two(-exponent);
  EACH(m, M) EACH(n, H_BLOCKS) EACH(lower, 2)
    result.block[m][n][lower] = pack(flow.block[m][n][2 * lower] * scale, flow.block[m][n][2 * lower + 1] * scale);
  unit *= power_of_two(exponent);
  return result;
}

// Over all rows: the products of 16 columns of `flow` with N blocks of `inputs`, and their own sums.
template <int N> struct Outer {
  float products[N][4] = {}, sums[4] = {};
  INLINE Outer(const Half* flow, int flow_stride, bool two_blocks, const Half* inputs, int stride) {
    UNROLL for (int row = 0; row < ROWS; row += 16) {
      const Square a = load_square<true, ACROSS_FIRST>(flow + row * flow_stride, flow_stride, true, two_blocks);
      auto add = [&](float(&to)[4], Pair b0, Pair b1) { mma(to, a.block[0], a.block[1], a.block[2], a.block[3], b0, b1); };
      add(sums, ONES, ONES);
      UNROLL for (int n = 0; n < N; n += 2) {
        const Square b = load_square<true>(inputs + row * stride + 8 * n, stride, true, n + 1 < N);
        EACH(j, 1 + (n + 1 < N)) add(products[n + j], b.block[2 * j], b.block[2 * j + 1]);
      }
    }
  }
  INLINE float own_sum() const { return LANE % 2 ? sums[2] : sums[0]; }
};

INLINE void add_to_vector(float (&gradient)[SLOTS], int vector, float x) {
  gradient[VECTOR_SLOT + vector / 2] += LANE % 4 / 2 == vector % 2 ? x : 0.f;
}

template <int N>
INLINE void add_hidden(float (&gradient)[SLOTS], int layer, const Outer<N>& outer, float of_products, float of_sums) {
  EACH(i, 4 * N) gradient[first_slot(layer) + i] += outer.products[i / 4][i % 4] * of_products;
  add_to_vector(gradient, layer, outer.own_sum() * of_sums);
}

// Adds a layer's gradient to this thread's slots. The cotangents are multiples of `unit`.
INLINE void add_layer(Pass& s, float (&gradient)[SLOTS], int layer, float unit, Scales scales) {
  const float both = unit * (layer ? scales.hidden_unit() : scales.input_unit());
  if (layer == DEPTH) {
    UNROLL for (int k = 0; k < OUT_BLOCKS; k += 2) {
      const Outer<2> outer(s.head[TOWER][0] + 8 * k, OUT_STRIDE, k + 1 < OUT_BLOCKS,
                           activations(s, DEPTH - 1, 0) + 16 * STRIP, STRIDE);
      EACH(lower, 1 + (k + 1 < OUT_BLOCKS)) EACH(i, 4) {
        const bool linear = 8 * (k + lower) + ROW < (TOWER ? LINEAR_1 : LINEAR_0);
        gradient[HEAD_SLOT + 4 * (k + lower) + i] += linear ? outer.products[i / 2][2 * lower + i % 2] * both : 0.f;
      }
      add_to_vector(gradient, DEPTH, 2 * STRIP == k && k + LANE % 2 < OUT_BLOCKS ? outer.own_sum() * unit : 0.f);
    }
    return;
  }
  const Half* flow = cotangents_of(s, layer, 0) + 16 * STRIP;
  if (layer) add_hidden(gradient, layer, Outer<H_BLOCKS>(flow, STRIDE, true, activations(s, layer - 1, 0), STRIDE), both, unit);
  else add_hidden(gradient, layer, Outer<IN_BLOCKS>(flow, STRIDE, true, s.x[0], IN_STRIDE), both, unit);
  if constexpr (LAYER_NORM) EACH(offset, 2) {
    float sum = 0;
    EACH(warp, ROW_WARPS) sum += s.norm_sums[TOWER][2 * layer + offset][warp * H + 16 * STRIP + LANE % 2 * 8 + ROW];
    add_to_vector(gradient, scale_vector(layer) + offset, sum);
  }
}

// Adds the gradient of the rows that have arrived, and calls `fetch_next()` once their samples have been read.
// `inputs` are the scales of all of them. The caller ends with `await_copies` and a barrier.
template <class Next, class Keep>
INLINE void add_pass(Pass& s, float (&gradient)[SLOTS], Scales inputs, Next fetch_next, Keep keep) {
  if (!s.real[0]) {
    __syncthreads();
    fetch_next();
    return;
  }
  const Tower& tower = s.towers[TOWER];
  const int row = FIRST_ROW + LANE % (16 * M);
  RowScales scales;
  EACH(m, M) EACH(lower, 2) scales.of[m][lower] = inputs;

  float x[IN], cotangents[OUT], units[DEPTH + 1];
  EACH(i, IN) x[i] = s.real[row] ? from_word<float>(s.samples[row][i]) : 0.f;
  store_row(s.x[row], x, inputs.input());  // every tower stores the same
  __syncwarp();
  forward<2>(tower, load_rows<IN_BLOCKS>(s.x[FIRST_ROW], IN_STRIDE), scales, s.out[TOWER][0] + FIRST_ROW, ROWS + 4,
             [&](int layer, const Operand<H_BLOCKS>& h) { store_rows(activations(s, layer, FIRST_ROW), STRIDE, h); });
  __syncthreads();

  const int exponent = agree_on_exponent(s, DEPTH, take_loss(s, cotangents, keep));
  fetch_next();
  store_row(s.head[TOWER][row], cotangents, power_of_two(-exponent));
  units[DEPTH] = power_of_two(exponent);
  __syncwarp();

  Operand<H_BLOCKS> flow;
  UNROLL for (int layer = DEPTH; layer >= 0; layer--) {
    if (layer < DEPTH) store_rows(cotangents_of(s, layer, FIRST_ROW), STRIDE, flow);
    if (layer) {
      const Half* matrix = tower.matrices + matrix_start(layer);
      Sums<H_BLOCKS> below = {};
      if (layer < DEPTH) multiply<true>(below, flow, matrix, STRIDE);
      else multiply<true>(below, load_rows<OUT_BLOCKS>(s.head[TOWER][FIRST_ROW], OUT_STRIDE), matrix, STRIDE);
      units[layer - 1] = units[layer];
      if constexpr (LAYER_NORM) flow = through_norm(s, layer - 1, below, scales, units[layer - 1]);
      else flow = through_activation(s, layer - 1, below);
    }
    if (!ROOMY) {  // the next cotangent takes the place of activations that this gradient reads
      __syncthreads();
      add_layer(s, gradient, layer, units[layer], inputs);
      if (layer) __syncthreads();
    }
  }
  if (ROOMY) {
    __syncthreads();
    EACH(layer, DEPTH + 1) add_layer(s, gradient, layer, units[layer], inputs);
  }
}
