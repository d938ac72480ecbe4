// The gradient of one large minibatch, whose PASSES passes are spread over BLOCKS blocks.
//
// Each block writes its own sums, [WEIGHTS + TERMS], so the result does not depend on their order.
static_assert(sizeof(Pass) <= SHARED_BYTES);

INLINE void run(const Buffers& b) {
  Pass& s = *(Pass*)shared_memory;
  const Index member = blockIdx.x, step = (member * EPOCHS + b.epoch[member]) * MINIBATCHES + b.minibatch[member];
  auto locate = [&](int pass) -> Fetch {
    return {b.samples + member * SAMPLES * FIELDS, b.steps + step * STEP_WORDS, row_index(b.indices + step * WIDTH, pass)};
  };
  begin(s, b.constants + member * CONSTANTS, locate(blockIdx.y));
  load_towers(s.towers, TOWERS, b.places, b.weights + member * WEIGHTS);
  const Scales inputs = {exponent_of(b.largest[member])};
  float gradient[SLOTS] = {};
  NO_UNROLL for (int pass = blockIdx.y; pass < PASSES; pass += BLOCKS) {
    await_copies();
    __syncthreads();
    add_pass(s, gradient, inputs, locate(pass + BLOCKS));
  }
  await_copies();

  float* sums = b.sums + (member * BLOCKS + blockIdx.y) * (WEIGHTS + TERMS);
  int at[SLOTS];
  EACH(slot, SLOTS) at[slot] = b.places[TOWER * TOWER_NUMBERS + position(slot)];
  EACH(slot, SLOTS) if (at[slot] >= 0) sums[at[slot]] = gradient[slot];
  for (int term = threadIdx.x; term < TERMS; term += THREADS) sums[WEIGHTS + term] = term_sum(s, term);
}
