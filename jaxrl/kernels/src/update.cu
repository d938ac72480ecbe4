// Up to EPOCHS epochs of MINIBATCHES gradient steps, each of PASSES passes, for one member in one block.
//
// The float32 weights and the optimiser's state stay on chip, with the thread that owns their gradient.
// They are written back once, and only if everything was finite.
//
// Needs ARRAYS (the weights, then the optimiser's arrays of their shape), CLOCK (the words of its other
// state), PARKED (how many of a thread's numbers lie in shared memory, for want of registers), SAMPLES,
// `Descend` (one weight's step) and `Enough` (whether an epoch with these sums is the last).
constexpr int WARPS = THREADS / 32, STEPS = EPOCHS * MINIBATCHES;

enum Count { STEPS_MADE, SAMPLES_TRAINED, EPOCHS_RUN, ENDED, COUNTS };

struct Shared {
  Pass pass;
  float parked[PARKED * THREADS + 1];
  float partial[WARPS];
  float sums[TERMS + 1];  // the terms, then the gradients' norms
  Word clock[2][CLOCK];   // steps take turns, since one thread writes while the others read
  Word counts[COUNTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Owned {
  float registers[ARRAYS * SLOTS], *parked;
  INLINE float& at(int array, int slot) {
    const int i = array * SLOTS + slot;
    return i < PARKED ? parked[i * THREADS] : registers[i];
  }
};

// The sum over the owners of weights. It holds a barrier.
INLINE float block_sum(Shared& s, float x) {
  x = warp_sum(WARP < STRIPS ? x : 0.f);
  if (LANE == 0) s.partial[threadIdx.x / 32] = x;
  __syncthreads();
  x = 0;
  EACH(warp, WARPS) x += s.partial[warp];
  return x;
}

// Gives the next pass this thread's weights.
INLINE void publish(Tower& tower, Owned& owned) {
  UNROLL for (int slot = 0; slot < VECTOR_SLOT; slot += 2)
    *(Pair*)(tower.matrices + position(slot)) = pack(owned.at(0, slot), owned.at(0, slot + 1));
  UNROLL for (int slot = VECTOR_SLOT; slot < SLOTS; slot++)
    ((float*)tower.vectors)[position(slot) - MATRIX_NUMBERS] = owned.at(0, slot);
}

INLINE void descend(Shared& s, Owned& owned, const float (&gradient)[SLOTS], float norm, int steps) {
  const Word norm_word = to_word(norm);
  const Descend step(s.pass.constants, s.clock[steps % 2], &norm_word);
  Word result[Descend::RESULTS];
  EACH(slot, SLOTS) {
    Word before[ARRAYS], own = to_word(gradient[slot]);
    EACH(array, ARRAYS) before[array] = to_word(owned.at(array, slot));
    step(before, &own, result);
    EACH(array, ARRAYS) owned.at(array, slot) = from_word<float>(result[array]);
  }
  publish(s.pass.towers[TOWER], owned);
  if (threadIdx.x == 0) {
    EACH(i, CLOCK) s.clock[(steps + 1) % 2][i] = result[ARRAYS + i];
    s.sums[TERMS] += norm;
  }
}

// Adds an epoch to the totals, and returns whether it is the last.
INLINE bool close_epoch(Shared& s, int samples) {
  Word sums[TERMS], count = samples, enough;
  EACH(term, TERMS) sums[term] = to_word(term_sum(s.pass, term));
  Enough(s.pass.constants)(sums, &count, &enough);
  __syncthreads();
  clear_terms(s.pass);
  if (threadIdx.x == 0) {
    EACH(term, TERMS) s.sums[term] += from_word<float>(sums[term]);
    s.counts[SAMPLES_TRAINED] += samples, s.counts[EPOCHS_RUN]++, s.counts[ENDED] = enough;
  }
  return enough;
}

INLINE Fetch locate(const Buffers& b, int step, int pass) {
  const Index member = blockIdx.x, at = member * STEPS + smaller(step, STEPS - 1);
  return {b.samples + member * SAMPLES * FIELDS, b.steps + at * STEP_WORDS, row_index(b.indices + at * WIDTH, pass)};
}

INLINE void run(const Buffers& b) {
  Shared& s = *(Shared*)shared_memory;
  const Index member = blockIdx.x;
  const int* places = b.places + TOWER * TOWER_NUMBERS;
  const int epochs = smaller(b.epochs[member], EPOCHS);
  if (epochs <= 0) {
    if (threadIdx.x == 0) {
      const Word idle[COUNTS] = {0, 0, 0, true};
      b.counts[member].write(idle);
      EACH(i, TERMS + 1) b.sums[member * (TERMS + 1) + i] = 0;
    }
    return;
  }
  begin(s.pass, b.constants + member * CONSTANTS, locate(b, 0, 0));
  if (threadIdx.x == 0) {
    EACH(i, COUNTS) s.counts[i] = 0;
    EACH(i, TERMS + 1) s.sums[i] = 0;
    b.clock[member].read(s.clock[0]);
  }
  Owned owned;
  owned.parked = s.parked + threadIdx.x;
  EACH(slot, SLOTS) {
    const int place = places[position(slot)];
    EACH(array, ARRAYS) owned.at(array, slot) = read_weight(opaque(b.arrays[array] + member * WEIGHTS), place);
  }
  publish(s.pass.towers[TOWER], owned);
  const Scales inputs = {exponent_of(b.largest[member])};
  await_copies();
  __syncthreads();

  int steps = 0, samples = 0;
  NO_UNROLL for (int step = 0; step < epochs * MINIBATCHES; step++) {
    const int count = s.pass.step[0];
    float gradient[SLOTS] = {}, squares[4] = {};
    NO_UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (pass) __syncthreads();
      add_pass(s.pass, gradient, inputs, locate(b, step + (pass + 1) / PASSES, (pass + 1) % PASSES), [](int, const Word*) {});
      await_copies();
    }
    EACH(slot, SLOTS) squares[slot % 4] += gradient[slot] * gradient[slot];
    const float norm = fast_sqrt(block_sum(s, (squares[0] + squares[1]) + (squares[2] + squares[3])));
    if (count) descend(s, owned, gradient, norm, steps++);  // an empty minibatch changes nothing
    samples += count;
    if ((step + 1) % MINIBATCHES) __syncthreads();
    else if (close_epoch(s, samples)) break;
    else samples = 0;
  }

  float zero = 0;  // or NaN
  if (threadIdx.x == 0) EACH(i, TERMS + 1) zero += s.sums[i] - s.sums[i];
  EACH(slot, SLOTS) zero += owned.at(0, slot) - owned.at(0, slot);
  zero = block_sum(s, zero);
  if (threadIdx.x == 0) {
    s.counts[STEPS_MADE] = steps, b.counts[member].write(s.counts);
    EACH(i, TERMS + 1) b.sums[member * (TERMS + 1) + i] = s.sums[i] + zero;
    if (zero == 0) b.clock[member].write(s.clock[steps % 2]);
  }
  if (zero != 0) return;
  int at[SLOTS];  // read anew, or they would take registers throughout
  EACH(slot, SLOTS) at[slot] = ((const volatile int*)places)[position(slot)];
  EACH(slot, SLOTS) EACH(array, ARRAYS)
    if (at[slot] >= 0) b.arrays[array][member * WEIGHTS + at[slot]] = owned.at(array, slot);
}
