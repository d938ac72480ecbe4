// Up to ITERATIONS iterations of an off-policy agent, for one member in one block.
//
// Each is STEPS steps of ENVS envs, then up to UPDATES gradient steps on WIDTH samples, with target updates
// between them. Replay is only read. The steps of these iterations go into `records`, and a draw that
// falls on one of them reads it from there.
//
// Needs `Features` and `Step` as a rollout does, `Loss`, `Descend`, and three functions of a draw: `Obs` and
// `NextObs` give the network's inputs, and `Targets` gives what `Loss` takes. `Targets` also takes the
// outputs of LOOKS forward passes. Bit i of BY_TARGET says that pass i has the target network's weights,
// and bit i of ON_NEXT that it reads `NextObs`. With LOCATES, `Locate` corrects an iteration's position.

// Where replay stands after an iteration's steps. Each member has a row more, for its start.
INLINE Word* position_after(const Buffers& b, Index iteration) {
  return (Word*)b.position[0] + (iteration + blockIdx.x + 1) * POSITION;
}

// One gradient step's draw from replay.
struct Draw {
  const Buffers& b;
  Index iteration;  // counted over all members
  int update;

  INLINE const Word* settings() const { return (const Word*)b.settings + iteration * SETTINGS; }
  // A sample beyond the last repeats it.
  INLINE const Word* noise(int number) const { return b.noise + (iteration * UPDATES + update) * WIDTH + smaller(number, WIDTH - 1); }
};

// The first arguments of a function of a draw, for the sample of that number.
#define DRAWN(draw, number) \
  draw.b.replay[blockIdx.x], draw.b.records[blockIdx.x], position_after(draw.b, draw.iteration), draw.noise(number), draw.settings()

// The block asks for the cache lines of an iteration's COUNT words.
template <int COUNT> INLINE void prefetch(const void* words, Index iteration) {
  for (int i = 32 * threadIdx.x; i < COUNT + 31; i += 32 * THREADS) cache((const Word*)words + iteration * COUNT + smaller(i, COUNT - 1));
}

// A learner's `blend` and `train` end with a barrier. Its `sum` gives thread i the iteration's sum of term i,
// and thread TERMS that of the gradients' norms. They are NaN if a weight is not finite.
template <class Learner> INLINE void run_iterations(const Buffers& b) {
  const Index first = Index(blockIdx.x) * ITERATIONS;
  const int count = b.count[blockIdx.x];
  Learner learner(b);
  NO_UNROLL for (int k = 0; k < count; k++) {
    const Index now = first + k, next = first + smaller(k + 1, ITERATIONS - 1);
    const int due = b.due[now];
    float kept = b.kept[now * (UPDATES + 1)];
    prefetch<STEPS * ENVS * decltype(b.draws)::WORDS>(b.draws.buffer, next), prefetch<UPDATES * WIDTH>(b.noise, next);
    prefetch<SETTINGS>(b.settings, next), prefetch<POSITION>(position_after(b, next), 0);

    NO_UNROLL for (int t = 0; t < STEPS; t++) learner.act(b, (now * STEPS + t) * ENVS);
    __syncthreads();
    if constexpr (LOCATES) {
      Word* position = position_after(b, now);
      const Locate locate(b.constants + Index(blockIdx.x) * CONSTANTS);
      if (threadIdx.x == 0) locate(b.replay[blockIdx.x], b.records[blockIdx.x], position - POSITION, position, position);
      __syncthreads();
    }
    NO_UNROLL for (int update = 0;; update++) {
      if (kept != 1) learner.blend(b, kept);
      if (update == due) break;
      kept = b.kept[now * (UPDATES + 1) + update + 1];
      learner.train(Draw{b, now, update});
    }
    const float sum = learner.sum();
    if (threadIdx.x <= TERMS) b.sums[now * (TERMS + 1) + threadIdx.x] = sum;
  }
  learner.store(b);
}
