// STEPS steps of some of the ENVS envs in one block: the block runs the policy, and each env has a warp
// for its step. An env's state stays in device memory, where only that warp reads and writes it.
//
// Needs `Step`, which stores the env's next state and its record. A recurrent policy also needs `Flags`:
// whether an env's episode starts, and whether it takes a step at all.
static_assert(ROWS == 16 && WARPS <= ROWS);
struct Flags;

template <class B, class Flags = ::Flags> INLINE void run(const B& b) {
  Wide& s = *(Wide*)shared_memory;
  const Index member = blockIdx.x;
  const Word* constants = b.constants + member * CONSTANTS;
  const Half* matrices = b.matrices + member * PACKED_NUMBERS;
  const int env = blockIdx.y * WARPS + WARP;
  const bool real = env < ENVS;
  const auto state = b.envs[member * ENVS + env];
  load_vectors(s, b.vector_places, b.weights + member * WEIGHTS);

  NO_UNROLL for (int t = 0; t < STEPS; t++) {
    const Index now = (member * STEPS + t) * ENVS + env;
    // The rows that belong to no env need their zeros only once.
    OWN_ROWS(row) if (t == 0 || (real && row == WARP)) observe(s, Features(constants), row, real && row == WARP, state);
    if constexpr (CARRY > 0) {
      Word flags[2] = {};
      const Flags read_flags(constants);
      if (real) read_flags(state, (Word*)flags);
      float* own = b.carry[0] + (member * ENVS + env) * CARRY;
      if (real) for (int i = LANE; i < CARRY; i += 32) b.carries[now * CARRY + i] = own[i];
      forward_from_carry(s, matrices, constants, [&](int row) -> Carry {
        return {real && row == WARP ? own : nullptr, flags[1] ? own : nullptr, 1.f - flags[0]};
      });
    } else {
      __syncthreads();
      forward<false>(s, matrices);
    }
    const Step step(constants);
    if (real) step(s.arenas[WARP], state, (const Word*)s.out[WARP], b.draws[now], state, b.records[now]);
  }
}
