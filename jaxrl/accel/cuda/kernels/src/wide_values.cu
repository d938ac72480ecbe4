// values.cu for a wide network: a block takes ROWS of the COUNT observations.
//
// A recurrent network values a successor from the carry that it has after the observation.
template <class B> INLINE void run(const B& b) {
  Wide& s = *(Wide*)shared_memory;
  // Blocks start in the order of this number, so those that run together read the same member's weights.
  const Word number = blockIdx.y * gridDim.x + blockIdx.x, part = number % BLOCKS;
  const Index member = number / BLOCKS, first = member * COUNT + part * ROWS, own = first + threadIdx.x;
  const Word* constants = b.constants + member * CONSTANTS;
  const Half* matrices = b.matrices + member * PACKED_NUMBERS;
  const int rows = smaller(ROWS, COUNT - int(part) * ROWS);
  const bool real = threadIdx.x < rows, wanted = real && b.wanted[own];
  load_vectors(s, b.vector_places, b.weights + member * WEIGHTS);
  const int rounds = 1 + block_max(s, wanted);  // few blocks have a successor to value

  Word result[Assess::RESULTS] = {};
  NO_UNROLL for (int successors = 0; successors < rounds; successors++) {
    const auto obs = successors ? b.next_obs : b.obs;
    OWN_ROWS(row) observe(s, Features(constants), row, row < rows, obs[first + row]);
    if constexpr (CARRY > 0) {
      forward_from_carry(s, matrices, constants, [&](int row) -> Carry {
        if (row >= rows) return {};
        float* after = b.wanted[first + row] ? b.after + (first + row) * CARRY : nullptr;
        if (successors) return {after, nullptr, 1.f};
        return {b.carry + (first + row) * CARRY, after, 1.f - b.starts[first + row]};
      });
    } else {
      __syncthreads();
      forward<false>(s, matrices);
    }
    const Assess assess(constants);
    if (real) assess(obs[own], (const Word*)s.out[threadIdx.x], (Word*)result);
    if (real && !successors) b.results[own].write(result);
  }
  if (real) b.next_values[own] = wanted ? from_word<float>(result[0]) : 0.f;
}
