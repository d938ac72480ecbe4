// The network on each of a rollout's COUNT observations, and on the successors that are wanted.
//
// Needs COUNT, TOWERS, BLOCK_ROWS, `Features` and `Assess`. Assess's result starts with the value.
constexpr int WARPS = THREADS / 32;
static_assert(M == 2, "each lane has a row");

struct Shared {
  Tower towers[TOWERS];
  Workspace spaces[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void run(const Buffers& b) {
  Shared& s = *(Shared*)shared_memory;
  const Index member = blockIdx.x;
  const int warp = threadIdx.x / 32, end = smaller(int(blockIdx.y + 1) * BLOCK_ROWS, COUNT);
  const Features features(b.constants + member * CONSTANTS);
  const Assess assess(b.constants + member * CONSTANTS);
  load_towers(s.towers, TOWERS, b.places, b.weights + member * WEIGHTS);
  __syncthreads();

  NO_UNROLL for (int first = blockIdx.y * BLOCK_ROWS + 32 * warp; first < end; first += THREADS) {
    const bool real = first + LANE < end;
    const Index row = member * COUNT + smaller(first + LANE, end - 1);
    const int rounds = 1 + warp_max(b.wanted[row]);  // few warps have a successor to value
    Word obs[Features::ARGUMENT_0] = {}, seen[IN], outputs[TOWERS * OUT], result[Assess::RESULTS];
    NO_UNROLL for (int successors = 0; successors < rounds; successors++) {
      if (successors) b.next_obs[row].read(obs);
      else b.obs[row].read(obs);
      features(obs, seen);
      evaluate<TOWERS, 2>(s.towers, s.spaces[warp], seen, outputs);
      assess(obs, outputs, result);
      if (real && !successors) b.results[row].write(result);
    }
    if (real) b.next_values[row] = b.wanted[row] ? from_word<float>(result[0]) : 0.f;
  }
}
