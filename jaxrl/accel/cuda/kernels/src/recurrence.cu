// out[t] = values[t] + decay[t] * out[t - 1] over STEPS steps (t + 1 in REVERSE), with a thread for
// each of ENVS envs.
INLINE void run(const Buffers& b) {
  constexpr int BATCH = 32;  // steps whose loads are under way at once
  const int env = blockIdx.y * THREADS + threadIdx.x;
  if (env >= ENVS) return;
  auto at = [&](int count) {
    const int t = smaller(count, STEPS - 1);
    return (Index(blockIdx.x) * STEPS + (REVERSE ? STEPS - 1 - t : t)) * ENVS + env;
  };
  float total = 0;
  for (int start = 0; start < STEPS; start += BATCH) {
    float decay[BATCH], values[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) decay[i] = b.decay[at(start + i)], values[i] = b.values[at(start + i)];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (start + i < STEPS) b.out[at(start + i)] = total = values[i] + decay[i] * total;
  }
}
