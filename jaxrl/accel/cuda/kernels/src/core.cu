// A recurrent core's loop over STEPS steps, forward or BACKWARD, for 8 of the SEQUENCES in one block.
//
// Each warp has 16 of the UNITS, and keeps their weights for the first HELD gates in its registers. The others
// stay in shared memory. A thread has two of those units, for one or two sequences. The warps show each
// other their numbers as float16, in a scale for each sequence.
//
// Needs GATES, STATES and `Cell`, which is one unit's step. Going forward it takes the state, then the gates'
// products with the input and with the state. Going backward it also takes the cotangent of the next state,
// and gives the cotangents of the state and of the products with it.
constexpr int WARPS = THREADS / 32, H = 16 * WARPS, SHOWN = BACKWARD ? GATES : 1;
constexpr int OWN = SEQUENCES > 4 ? 4 : 2;  // a thread's pairs of a unit and a sequence

struct Shared {
  Half gates[GATES - HELD + (GATES == HELD)][H][H + 8];  // the held ones pass through the first
  Half x[8][SHOWN * H + 8];
  float largest[WARPS][8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE int unit_of(int own) { return threadIdx.x / 32 * 16 + own % 2 * 8 + ROW; }
INLINE int sequence_of(int own) { return 8 * blockIdx.y + own / 2 * 4 + LANE % 4; }
INLINE bool is_real(int own) { return unit_of(own) < UNITS && sequence_of(own) < SEQUENCES; }

// COUNT numbers of one unit and sequence, in an array [members, LENGTH, SEQUENCES, COUNT, UNITS].
template <int COUNT, int LENGTH = STEPS> struct Fields {
  Word words[COUNT];
  static INLINE Index start(int t, int own) {
    const Index row = (Index(blockIdx.x) * LENGTH + t) * SEQUENCES + smaller(sequence_of(own), SEQUENCES - 1);
    return row * COUNT * UNITS + smaller(unit_of(own), UNITS - 1);
  }
  INLINE void read(const float* array, int t, int own) { EACH(i, COUNT) words[i] = to_word(array[start(t, own) + i * UNITS]); }
  INLINE void write(float* array, int t, int own) const {
    if (is_real(own)) EACH(i, COUNT) array[start(t, own) + i * UNITS] = from_word<float>(words[i]);
  }
  INLINE float operator[](int i) const { return from_word<float>(words[i]); }
};

INLINE float read_keep(const float* keep, int t, int own) {
  return keep[(Index(blockIdx.x) * STEPS + t) * SEQUENCES + smaller(sequence_of(own), SEQUENCES - 1)];
}

struct Weights {
  Square held[HELD][WARPS];

  // The warp's k-th tile of the weights in `gates[place]`.
  static INLINE Square tile(int place, int k) {
    const auto& gate = ((Shared*)shared_memory)->gates[place];
    const int own = threadIdx.x / 32 * 16;
    return BACKWARD ? load_square<false>(&gate[own][16 * k], H + 8, true, true)
                    : load_square<true, ACROSS_FIRST>(&gate[16 * k][own], H + 8, true, true);
  }

  INLINE Weights(const float* all) {
    Shared& s = *(Shared*)shared_memory;
    EACH(g, GATES) {
      const float* matrix = all + (Index(blockIdx.x) * GATES + g) * UNITS * UNITS;
      UNROLL_A_LITTLE for (int i = 2 * threadIdx.x; i < H * H; i += 2 * THREADS) {
        auto at = [&](int row, int column) { return read_weight(matrix, larger(row, column) < UNITS ? row * UNITS + column : -1); };
        *(Pair*)&s.gates[g < HELD ? 0 : g - HELD][i / H][i % H] = pack(at(i / H, i % H), at(i / H, i % H + 1));
      }
      __syncthreads();
      if (g < HELD) EACH(k, WARPS) held[g % HELD][k] = tile(0, k);
      __syncthreads();
    }
  }

  // Each gate's product with the numbers `x` of all threads. It holds two barriers.
  INLINE void multiply(float (&x)[OWN][SHOWN], float (&products)[OWN][GATES]) const {
    Shared& s = *(Shared*)shared_memory;
    EACH(e, OWN / 2) {
      float largest = 0;
      UNROLL for (int own = 2 * e; own < 2 * e + 2; own++) EACH(g, SHOWN) {
        x[own][g] = is_real(own) ? x[own][g] : 0.f;
        largest = fmaxf(largest, fabsf(x[own][g]));
      }
      UNROLL for (int mask = 4; mask < 32; mask *= 2) largest = fmaxf(largest, shuffle_xor(largest, mask));
      if (ROW == 0) s.largest[threadIdx.x / 32][COLUMN + e] = largest;
    }
    __syncthreads();
    int exponents[OWN / 2];
    EACH(e, OWN / 2) {
      float largest = 0;
      EACH(warp, WARPS) largest = fmaxf(largest, s.largest[warp][COLUMN + e]);
      exponents[e] = exponent_of(largest);
    }
    EACH(own, OWN) EACH(g, SHOWN)
      s.x[COLUMN + own / 2][g * H + unit_of(own)] = Half(pack(x[own][g] * power_of_two(14 - exponents[own / 2]), 0));
    __syncthreads();
    float sums[GATES][4] = {};  // a row of `x` that is never written gives sums that are never read
    EACH(k, WARPS) EACH(g, GATES) {
      const Pair* shown = (const Pair*)&s.x[ROW][g % SHOWN * H + 16 * k + COLUMN];
      const Square w = g < HELD ? held[g % HELD][k] : tile(g - HELD, k);
      mma(sums[g], w.block[0], w.block[1], w.block[2], w.block[3], shown[0], shown[4]);
    }
    EACH(own, OWN) EACH(g, GATES) products[own][g] = sums[g][own % 2 * 2 + own / 2] * power_of_two(exponents[own / 2] - 14);
  }
};

template <class B, class C = Cell> INLINE void run(const B& b) {
  const Weights weights(b.weights);
  const C cell(b.constants + Index(blockIdx.x) * CONSTANTS);
  Fields<STATES> state[OWN] = {};
  Fields<GATES> from_input[OWN], from_state[OWN];
  float keep[OWN], x[OWN][SHOWN], products[OWN][GATES];

  if constexpr (!BACKWARD) {
    EACH(own, OWN) {
      Fields<STATES, 1> start;
      start.read(b.start, 0, own), keep[own] = read_keep(b.keep, 0, own);
      EACH(i, STATES) state[own].words[i] = start.words[i];
    }
    NO_UNROLL for (int t = 0; t < STEPS; t++) {
      EACH(own, OWN) {
        EACH(i, STATES) state[own].words[i] = to_word(state[own][i] * keep[own]);
        x[own][0] = state[own][0];
        // These arrive during the product.
        from_input[own].read(b.from_input, t, own), keep[own] = read_keep(b.keep, smaller(t + 1, STEPS - 1), own);
      }
      weights.multiply(x, products);
      EACH(own, OWN) {
        const Fields<STATES> before = state[own];
        EACH(g, GATES) from_state[own].words[g] = to_word(products[own][g]);
        cell(before.words, from_input[own].words, from_state[own].words, state[own].words);
        state[own].write(b.results, t, own);
      }
    }
  } else {
    Fields<STATES> before[OWN], cotangent[OWN];
    auto read_step = [&](int t, int own) {
      before[own].read(b.before, t, own), cotangent[own].read(b.cotangent, t, own);
      from_input[own].read(b.from_input, t, own), from_state[own].read(b.from_state, t, own);
    };
    EACH(own, OWN) read_step(STEPS - 1, own);
    NO_UNROLL for (int t = STEPS - 1; t >= 0; t--) {
      Word flows[OWN][STATES + GATES];
      EACH(own, OWN) {
        EACH(i, STATES) state[own].words[i] = to_word(state[own][i] + cotangent[own][i]);
        state[own].write(b.results, t, own);
        cell(before[own].words, from_input[own].words, from_state[own].words, state[own].words, flows[own]);
        EACH(g, SHOWN) x[own][g] = from_word<float>(flows[own][STATES + g]);
        read_step(larger(t - 1, 0), own), keep[own] = read_keep(b.keep, t, own);
      }
      weights.multiply(x, products);
      EACH(own, OWN) EACH(i, STATES) {
        float flow = from_word<float>(flows[own][i]);
        if (i == 0) EACH(g, GATES) flow += products[own][g];
        state[own].words[i] = to_word(flow * keep[own]);
      }
    }
  }
}
