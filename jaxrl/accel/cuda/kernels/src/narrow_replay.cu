// The learner of replay.cuh for a small MLP, whose weights stay on chip. Each env has a thread.
//
// Of the target network only the float16 copy is on chip. Its float32 weights follow the ARRAYS in device memory.
static_assert(TOWERS == 1 && TERMS < THREADS);

struct Shared : Resident {
  alignas(16) Tower target;
  Workspace spaces[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Learner {
  Shared& s = *(Shared*)shared_memory;
  Owned owned;
  int steps = 0;
  float norms = 0;

  INLINE Learner(const Buffers& b) {
    begin(s.pass, b.constants + Index(blockIdx.x) * CONSTANTS);
    if (threadIdx.x == 0) b.clock[blockIdx.x].read(s.clock[0]);
    owned.load(s, b.places, b.before);
    set_target(b, b.before[ARRAYS], [](int, float target) { return target; });
  }

  // Each weight of the target network becomes `change(slot, its value in from)`. It ends with a barrier.
  template <class Change> INLINE void set_target(const Buffers& b, const float* from, Change change) {
    if (WARP < STRIPS) {
      int place[SLOTS];
      float target[SLOTS], *to = opaque(b.after[ARRAYS] + Index(blockIdx.x) * WEIGHTS);
      find_places(b.places, place);
      from = opaque(from + Index(blockIdx.x) * WEIGHTS);
      // For padding, `read_weight` reads and drops an array's first word. The first weight's owner may be writing that of `from`.
      EACH(slot, SLOTS) target[slot] = change(slot, read_weight(place[slot] >= 0 ? from : (const float*)b.places, place[slot]));
      EACH(slot, SLOTS) if (place[slot] >= 0) to[place[slot]] = target[slot];
      publish(s.target, [&](int slot) { return target[slot]; });
    }
    __syncthreads();
  }

  INLINE void blend(const Buffers& b, float kept) {
    set_target(b, b.after[ARRAYS], [&](int slot, float target) { return kept * target + (1 - kept) * owned.at(0, slot); });
  }

  // One step of all envs, whose draws and records start at the row `first`.
  INLINE void act(const Buffers& b, Index first) {
    NO_UNROLL for (int start = 16 * M * WARP; start < ENVS; start += 16 * M * WARPS) {
      const int env = smaller(start + LANE, ENVS - 1);
      const bool real = LANE < 16 * M && start + LANE < ENVS;
      const auto own = b.envs[Index(blockIdx.x) * ENVS + env];
      Word state[Step::ARGUMENT_0] = {}, draw[Step::ARGUMENT_2] = {}, seen[IN], outputs[OUT], result[Step::RESULTS];
      if (real) own.read(state), b.draws.read(first + env, draw);
      Features(s.pass.constants)(state, seen);
      evaluate<1, 2>(s.pass.towers, s.spaces[WARP], seen, outputs);
      if (real) {
        Step(s.pass.constants)(state, outputs, draw, result);
        own.write(result), b.records[first + env].write(result + Step::ARGUMENT_0);
      }
    }
  }

  // Lays out a pass's samples and their targets, and returns their scales. It holds a barrier.
  INLINE Scales prepare(const Draw& draw, int pass) {
    const int row = FIRST_ROW + LANE % (16 * M), number = pass * ROWS + row;
    Word obs[IN], next_obs[IN], outputs[LOOKS + 1][OUT];
    Obs(s.pass.constants)(DRAWN(draw, number), obs);
    NextObs(s.pass.constants)(DRAWN(draw, number), next_obs);
    float largest = 0;
    EACH(i, IN) s.pass.samples[row][i] = obs[i], largest = fmaxf(largest, fabsf(from_word<float>(obs[i])));
    EACH(i, LOOKS)
      evaluate<1, 2>(BY_TARGET >> i & 1 ? &s.target : s.pass.towers, s.spaces[WARP], ON_NEXT >> i & 1 ? next_obs : obs, outputs[i]);
    Targets(s.pass.constants)(DRAWN(draw, number), outputs[0], s.pass.samples[row] + IN);
    s.pass.real[row] = number < WIDTH;
    for (int i = threadIdx.x; i < SETTINGS; i += THREADS) s.pass.step[i] = draw.settings()[i];
    return {agree_on_exponent(s.pass, 0, largest) + 1};
  }

  INLINE void train(const Draw& draw) {
    float gradient[SLOTS] = {};
    NO_UNROLL for (int pass = 0; pass < PASSES; pass++)
      add_pass(s.pass, gradient, prepare(draw, pass), [] {}, [](int, const Word*) {});
    const float norm = norm_of(s, gradient);
    owned.descend(s, gradient, norm, steps++, draw.settings());
    norms += norm;
    __syncthreads();
  }

  INLINE float sum() {
    float sum = norms;
    if (const int term = threadIdx.x; term < TERMS) {
      sum = term_sum(s.pass, term);
      EACH(warp, WARPS) s.pass.terms[warp][term] = 0;
    }
    norms = 0;
    return sum + block_sum(s, owned.zero());
  }

  INLINE void store(const Buffers& b) {
    if (threadIdx.x == 0) b.clock[blockIdx.x].write(s.clock[steps % 2]);
    owned.store(b.places, b.after);
  }
};

INLINE void run(const Buffers& b) { run_iterations<Learner>(b); }
