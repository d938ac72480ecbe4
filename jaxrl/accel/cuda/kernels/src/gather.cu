// result[i] is the sum of PARTS rows of LENGTH numbers at places[i], or 0 where that is -1.
//
// Needs COUNT (the length of the result) and EACH_THREAD (how many of them a thread makes).
INLINE void put(float& to, float x) { to = x; }
INLINE void put(Half& to, float x) { to = Half(pack(x, 0)); }

INLINE void run(const Buffers& b) {
  const Index member = blockIdx.x;
  const int first = blockIdx.y * EACH_THREAD * THREADS + threadIdx.x;
  float sums[EACH_THREAD] = {};
  int places[EACH_THREAD];
  EACH(k, EACH_THREAD) places[k] = b.places[smaller(first + k * THREADS, COUNT - 1)];
  UNROLL_A_LITTLE for (int part = 0; part < PARTS; part++)
    EACH(k, EACH_THREAD) sums[k] += b.parts[(member * PARTS + part) * LENGTH + larger(places[k], 0)];
  EACH(k, EACH_THREAD)
    if (first + k * THREADS < COUNT) put(b.result[member * COUNT + first + k * THREADS], places[k] < 0 ? 0.f : sums[k]);
}
