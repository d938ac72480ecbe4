// Up to EPOCHS epochs of MINIBATCHES gradient steps, each of PASSES passes, for one member in one block.
//
// The weights and the optimiser's state are written back once, and only if everything was finite.
//
// Needs SAMPLES, `Enough` (whether an epoch with these sums is the last) and `Kept` (the share of the change
// that is written back).
constexpr int STEPS = EPOCHS * MINIBATCHES;

enum Count { STEPS_MADE, SAMPLES_TRAINED, EPOCHS_RUN, ENDED, COUNTS };

struct Shared : Resident {
  float sums[TERMS + 1];  // the terms, then the gradients' norms
  Word counts[COUNTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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
  const int epochs = smaller(b.epochs[member], EPOCHS);
  if (epochs <= 0) {
    if (threadIdx.x == 0) {
      const Word idle[COUNTS] = {0, 0, 0, true};
      b.counts[member].write(idle);
      EACH(i, TERMS + 1) b.sums[member * (TERMS + 1) + i] = 0;
    }
    return;
  }
  fetch(s.pass, locate(b, 0, 0));
  begin(s.pass, b.constants + member * CONSTANTS);
  if (threadIdx.x == 0) {
    EACH(i, COUNTS) s.counts[i] = 0;
    EACH(i, TERMS + 1) s.sums[i] = 0;
    b.clock[member].read(s.clock[0]);
  }
  Owned owned;
  owned.load(s, b.places, b.arrays);
  const Scales inputs = {exponent_of(b.largest[member])};
  await_copies();
  __syncthreads();

  int steps = 0, samples = 0;
  NO_UNROLL for (int step = 0; step < epochs * MINIBATCHES; step++) {
    const int count = s.pass.step[0];
    float gradient[SLOTS] = {};
    NO_UNROLL for (int pass = 0; pass < PASSES; pass++) {
      if (pass) __syncthreads();
      const Fetch next = locate(b, step + (pass + 1) / PASSES, (pass + 1) % PASSES);
      add_pass(s.pass, gradient, inputs, [&] { fetch(s.pass, next); }, [](int, const Word*) {});
      await_copies();
    }
    const float norm = norm_of(s, gradient);
    if (count) {  // an empty minibatch changes nothing
      owned.descend(s, gradient, norm, steps++);
      if (threadIdx.x == 0) s.sums[TERMS] += norm;
    }
    samples += count;
    if ((step + 1) % MINIBATCHES) __syncthreads();
    else if (close_epoch(s, samples)) break;
    else samples = 0;
  }

  float zero = owned.zero();
  if (threadIdx.x == 0) EACH(i, TERMS + 1) zero += s.sums[i] - s.sums[i];
  zero = block_sum(s, zero);
  if (threadIdx.x == 0) {
    s.counts[STEPS_MADE] = steps, b.counts[member].write(s.counts);
    EACH(i, TERMS + 1) b.sums[member * (TERMS + 1) + i] = s.sums[i] + zero;
    if (zero == 0) b.clock[member].write(s.clock[steps % 2]);
  }
  if (zero != 0) return;
  Word kept;
  Kept(s.pass.constants)(&kept);
  if (from_word<float>(kept) < 1) owned.keep(from_word<float>(kept), b.places, b.arrays);
  owned.store(b.places, b.arrays);
}
