// The gradient of one minibatch of WIDTH samples, whose passes of ROWS samples are spread over BLOCKS blocks.
//
// Each block has its own sums, so the result does not depend on the blocks' order. With GATHERS, the minibatch
// is one of EPOCHS x MINIBATCHES, given by its indices among SAMPLES samples. Otherwise it is all the samples,
// and each one's terms are stored as well.
static_assert(BLOCKS <= PASSES);

template <class B> INLINE void run(const B& b) {
  Wide& s = *(Wide*)shared_memory;
  const Index member = blockIdx.x;
  const Word* constants = b.constants + member * CONSTANTS;
  const Half* matrices = b.matrices + member * PACKED_NUMBERS;
  Index step = member;
  if constexpr (GATHERS) step = member * EPOCHS * MINIBATCHES + b.number[member];
  auto sample_at = [&](int place) {  // or -1 for padding, which comes last
    if constexpr (GATHERS) return place < WIDTH ? b.indices[step * WIDTH + place] : -1;
    else return place < WIDTH ? place : -1;
  };
  Sums sums = {b.sums + (member * BLOCKS + blockIdx.y) * SUM_NUMBERS, false};
  load_vectors(s, b.vector_places, b.weights + member * WEIGHTS);

  NO_UNROLL for (int pass = blockIdx.y; pass < PASSES; pass += BLOCKS, sums.started = true) {
    if (sums.started && sample_at(pass * ROWS) < 0) break;
    // This block's next observations start on their way to the cache.
    if (const int sample = sample_at((pass + BLOCKS) * ROWS + threadIdx.x % ROWS); sample >= 0)
      b.obs[member * SAMPLES + sample].prefetch(threadIdx.x / ROWS, THREADS / ROWS);
    OWN_ROWS(row) {
      const int sample = sample_at(pass * ROWS + row);
      observe(s, Features(constants), row, sample >= 0, b.obs[member * SAMPLES + sample]);
    }
    __syncthreads();
    forward<true>(s, matrices);
    Word result[Loss::RESULTS] = {};
    if (const int row = threadIdx.x, sample = row < ROWS ? sample_at(pass * ROWS + row) : -1; sample >= 0) {
      const Loss loss(constants);
      loss((const Word*)s.out[row], b.samples[member * SAMPLES + sample], b.steps[step], (Word*)result);
      if constexpr (!GATHERS) b.terms[member * SAMPLES + sample].write(result + OUTPUTS);
    }
    add_gradient(s, matrices, sums, result);
  }
}
