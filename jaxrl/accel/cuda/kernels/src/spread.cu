// The gradient of one minibatch, whose PASSES passes are spread over BLOCKS blocks.
//
// Each block writes its own sums, [WEIGHTS + TERMS], so the result does not depend on their order.
// With GATHERS, the minibatch is one of EPOCHS x MINIBATCHES, given by its indices among SAMPLES samples.
// Otherwise it is all the samples, and each one's terms are stored as well.
static_assert(sizeof(Pass) <= SHARED_BYTES);

template <class B> INLINE void run(const B& b) {
  Pass& s = *(Pass*)shared_memory;
  const Index member = blockIdx.x;
  const Word* statistics = nullptr;
  const int* indices = nullptr;
  if constexpr (GATHERS) {
    const Index step = member * EPOCHS * MINIBATCHES + b.number[member];
    statistics = b.steps + step * STEP_WORDS, indices = b.indices + step * WIDTH;
  }
  auto locate = [&](int pass) -> Fetch { return {b.samples + member * SAMPLES * FIELDS, statistics, row_index(indices, pass)}; };
  fetch(s, locate(blockIdx.y));
  begin(s, b.constants + member * CONSTANTS);
  load_towers(s.towers, TOWERS, b.places, b.weights + member * WEIGHTS);
  const Scales inputs = {exponent_of(b.largest[member])};
  float gradient[SLOTS] = {};
  NO_UNROLL for (int pass = blockIdx.y; pass < PASSES; pass += BLOCKS) {
    await_copies();
    __syncthreads();
    const Fetch next = locate(pass + BLOCKS);
    add_pass(s, gradient, inputs, [&] { fetch(s, next); }, [&](int row, const Word* terms) {
      if constexpr (!GATHERS) if (TOWER == 0 && WARP < ROW_WARPS && LANE < 16 * M) b.terms[member * SAMPLES + pass * ROWS + row].write(terms);
    });
  }
  await_copies();

  float* sums = b.sums + (member * BLOCKS + blockIdx.y) * (WEIGHTS + TERMS);
  int at[SLOTS];
  EACH(slot, SLOTS) at[slot] = b.places[TOWER * TOWER_NUMBERS + position(slot)];
  EACH(slot, SLOTS) if (at[slot] >= 0) sums[at[slot]] = gradient[slot];
  for (int term = threadIdx.x; term < TERMS; term += THREADS) sums[WEIGHTS + term] = term_sum(s, term);
}
