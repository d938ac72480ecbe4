// The learner of replay.cuh for a network whose weights stream through the cache. Each env has a warp.
//
// The block first copies the ARRAYS and the target network into `work`, in the order of the gradient's sums,
// so that the optimiser reads and writes whole cache lines. The gradient follows them there. `matrices`
// holds the float16 tiles of the network, and then those of the target network.
//
// Needs ACTING_ROWS, and `mirrors`: for each tile of a matrix, where its transposed tile starts, or -1.
constexpr int OWNED = MATRIX_NUMBERS + VECTOR_NUMBERS, TARGET = ARRAYS, GRADIENT = ARRAYS + 1;
static_assert(TERMS < THREADS);

// The block divides the weights into runs of eight, each of which starts at `at`.
#define OWN_WEIGHTS(at) NO_UNROLL for (int at = 8 * threadIdx.x; at < OWNED; at += 8 * THREADS)

struct Learner {
  struct alignas(16) Eight { float x[8]; };
  Wide& s = *(Wide*)shared_memory;
  const Word* constants;
  float* work;
  Half* matrices;
  Word clock[CLOCK + 1];
  float total = 0;  // of this thread's term
  bool broken = false;

  INLINE Learner(const Buffers& b)
      : constants(b.constants + Index(blockIdx.x) * CONSTANTS),
        work(b.work + Index(blockIdx.x) * (GRADIENT + 1) * SUM_NUMBERS),
        matrices(b.matrices + Index(blockIdx.x) * (PACKED_NUMBERS + MATRIX_NUMBERS)) {
    b.clock[blockIdx.x].read(clock);
    OWN_WEIGHTS(at) EACH(array, TARGET + 1) {
      Eight found;
      EACH(i, 8) found.x[i] = read_weight(b.before[array] + Index(blockIdx.x) * WEIGHTS, b.places[at + i]);
      set(b, array, at, found);
    }
    __syncthreads();
  }

  INLINE Eight& eight(int array, int at) const { return *(Eight*)(work + array * SUM_NUMBERS + at); }
  INLINE Half* tiles(int array) const { return matrices + (array == TARGET ? PACKED_NUMBERS : 0); }

  // Stores some numbers of an array, and if they are weights their float16 copies too.
  INLINE void set(const Buffers& b, int array, int at, const Eight& numbers) {
    eight(array, at) = numbers;
    if (array == 0) EACH(i, 8) broken |= numbers.x[i] - numbers.x[i] != 0;
    if (at >= MATRIX_NUMBERS || (array != 0 && array != TARGET)) return;
    Tile tile, mirrored;
    EACH(i, 4) tile.pairs[i] = pack(numbers.x[2 * i], numbers.x[2 * i + 1]);
    *(Tile*)(tiles(array) + at) = tile;
    if (const int mirror = array == 0 ? b.mirrors[at / 256] : -1; mirror >= 0) {
      EACH(i, 4) mirrored.pairs[i] = transposed(tile.pairs[i % 2 * 2 + i / 2]);
      ((Tile*)(matrices + mirror))[LANE] = mirrored;
    }
  }

  INLINE void blend(const Buffers& b, float kept) {
    OWN_WEIGHTS(at) {
      Eight target = eight(TARGET, at), weights = eight(0, at);
      EACH(i, 8) target.x[i] = kept * target.x[i] + (1 - kept) * weights.x[i];
      set(b, TARGET, at, target);
    }
    __syncthreads();
  }

  // The outputs for the first COUNT rows with the weights in `array`. It waits for the input itself.
  template <bool KEEP, int COUNT = ROWS> INLINE void evaluate(int array) {
    for (int i = threadIdx.x; i < VECTOR_NUMBERS; i += THREADS) s.vectors[i] = work[array * SUM_NUMBERS + MATRIX_NUMBERS + i];
    __syncthreads();
    forward<KEEP, COUNT>(s, tiles(array));
  }

  // One step of all envs, whose draws and records start at the row `first`.
  INLINE void act(const Buffers& b, Index first) {
    NO_UNROLL for (int start = 0; start < ENVS; start += ACTING_ROWS) {
      auto state = [&](int row) { return b.envs[Index(blockIdx.x) * ENVS + start + row]; };
      FIRST_ROWS(row, ACTING_ROWS) observe(s, Features(constants), row, start + row < ENVS, state(row));
      evaluate<false, ACTING_ROWS>(0);
      FIRST_ROWS(row, smaller(ACTING_ROWS, ENVS - start)) {
        Word draw[Step::ARGUMENT_2] = {};
        b.draws.read(first + start + row, draw);
        const Step step(constants);
        step(s.arenas[WARP], state(row), (const Word*)s.out[row], (const Word*)draw, state(row), b.records[first + start + row]);
      }
    }
  }

  template <class Function> INLINE void show(const Draw& draw, int pass) {
    OWN_ROWS(row) observe(s, Function(constants), row, pass * ROWS + row < WIDTH, DRAWN(draw, pass * ROWS + row));
  }

  INLINE void add_pass(const Draw& draw, int pass) {
    const int row = threadIdx.x, number = pass * ROWS + row;
    const bool real = row < ROWS && number < WIDTH;
    Word outputs[LOOKS + 1][OUTPUTS], fields[Targets::RESULTS + 1], result[Loss::RESULTS] = {};
    EACH(look, LOOKS) {
      if (!(ON_NEXT >> look & 1)) show<Obs>(draw, pass);
      else if (!(2 * ON_NEXT >> look & 1)) show<NextObs>(draw, pass);  // or the last pass has left it there
      evaluate<false>(BY_TARGET >> look & 1 ? TARGET : 0);
      if (real) EACH(i, OUTPUTS) outputs[look][i] = s.out[row][i];
    }
    const Targets targets(constants);
    if (real) targets(DRAWN(draw, number), (const Word*)outputs[0], (Word*)fields);
    show<Obs>(draw, pass);
    evaluate<true>(0);
    const Loss loss(constants);
    if (real) loss((const Word*)s.out[row], (const Word*)fields, draw.settings(), (Word*)result);
    add_gradient(s, matrices, Sums{work + GRADIENT * SUM_NUMBERS, pass > 0}, result);
  }

  // It holds a barrier.
  INLINE float gradient_norm() {
    float squares = 0;
    OWN_WEIGHTS(at) {
      const Eight gradient = eight(GRADIENT, at);
      EACH(i, 8) squares += gradient.x[i] * gradient.x[i];
    }
    squares = warp_sum(squares);
    if (LANE == 0) s.largest[WARP] = to_word(squares);
    __syncthreads();
    return fast_sqrt(warp_sum(LANE < WARPS ? from_word<float>(s.largest[LANE]) : 0.f));
  }

  INLINE void train(const Draw& draw) {
    NO_UNROLL for (int pass = 0; pass < PASSES; pass++) add_pass(draw, pass);
    const Word norm = to_word(gradient_norm());
    total += threadIdx.x < TERMS ? work[GRADIENT * SUM_NUMBERS + OWNED + threadIdx.x] : from_word<float>(norm);
    const Descend step(constants, clock, &norm, draw.settings());
    Word before[ARRAYS] = {}, result[Descend::RESULTS];
    OWN_WEIGHTS(at) {
      Eight arrays[ARRAYS], gradient = eight(GRADIENT, at);
      EACH(array, ARRAYS) arrays[array] = eight(array, at);
      EACH(i, 8) {
        const Word own = to_word(gradient.x[i]);
        EACH(array, ARRAYS) before[array] = to_word(arrays[array].x[i]);
        step(before, &own, result);
        EACH(array, ARRAYS) arrays[array].x[i] = from_word<float>(result[array]);
      }
      EACH(array, ARRAYS) set(draw.b, array, at, arrays[array]);
    }
    step(before, &norm, result);  // for the clock alone, which a thread with no weights needs too
    EACH(i, CLOCK) clock[i] = result[ARRAYS + i];
    __syncthreads();
  }

  INLINE float sum() {
    const float sum = block_max(s, broken) ? from_word<float>(~0u) : total;
    total = 0;
    return sum;
  }

  INLINE void store(const Buffers& b) {
    if (threadIdx.x == 0) b.clock[blockIdx.x].write(clock);
    OWN_WEIGHTS(at) EACH(array, TARGET + 1) {
      const Eight numbers = eight(array, at);
      EACH(i, 8) if (const int place = b.places[at + i]; place >= 0) b.after[array][Index(blockIdx.x) * WEIGHTS + place] = numbers.x[i];
    }
  }
};

INLINE void run(const Buffers& b) { run_iterations<Learner>(b); }
