// A small MLP's float32 weights and its optimiser's state on chip, with the thread that owns their gradient.
//
// Needs ARRAYS (the weights, then the optimiser's arrays of their shape), CLOCK (the words of its other
// state), PARKED (how many of a thread's numbers lie in shared memory, for want of registers) and
// `Descend` (one weight's step).
constexpr int WARPS = THREADS / 32;

struct Resident {
  Pass pass;
  float parked[PARKED * THREADS + 1];
  float partial[WARPS];
  Word clock[2][CLOCK + 1];  // steps take turns, since one thread writes while the others read
};

// The sum over the owners of weights. It holds a barrier.
INLINE float block_sum(Resident& s, float x) {
  x = warp_sum(WARP < STRIPS ? x : 0.f);
  if (LANE == 0) s.partial[threadIdx.x / 32] = x;
  __syncthreads();
  x = 0;
  EACH(warp, WARPS) x += s.partial[warp];
  return x;
}

// It holds a barrier.
INLINE float norm_of(Resident& s, const float (&gradient)[SLOTS]) {
  float squares[4] = {};
  EACH(slot, SLOTS) squares[slot % 4] += gradient[slot] * gradient[slot];
  return fast_sqrt(block_sum(s, (squares[0] + squares[1]) + (squares[2] + squares[3])));
}

// Gives the next pass this thread's `weight(slot)`.
template <class Weight> INLINE void publish(Tower& tower, Weight weight) {
  UNROLL for (int slot = 0; slot < VECTOR_SLOT; slot += 2)
    *(Pair*)(tower.matrices + position(slot)) = pack(weight(slot), weight(slot + 1));
  UNROLL for (int slot = VECTOR_SLOT; slot < SLOTS; slot++)
    ((float*)tower.vectors)[position(slot) - MATRIX_NUMBERS] = weight(slot);
}

// Where this thread's weights lie in the flat vector. They are read anew, or they would take registers throughout.
INLINE void find_places(const int* places, int (&at)[SLOTS]) {
  EACH(slot, SLOTS) at[slot] = ((const volatile int*)places)[TOWER * TOWER_NUMBERS + position(slot)];
}

struct Owned {
  float registers[ARRAYS * SLOTS], *parked;
  INLINE float& at(int array, int slot) {
    const int i = array * SLOTS + slot;
    return i < PARKED ? parked[i * THREADS] : registers[i];
  }

  // The caller waits for it.
  INLINE void load(Resident& s, const int* places, const float* const* arrays) {
    parked = s.parked + threadIdx.x;
    EACH(slot, SLOTS) {
      const int place = places[TOWER * TOWER_NUMBERS + position(slot)];
      EACH(array, ARRAYS) at(array, slot) = read_weight(opaque(arrays[array] + Index(blockIdx.x) * WEIGHTS), place);
    }
    publish(s.pass.towers[TOWER], [&](int slot) { return at(0, slot); });
  }

  // The step that follows so many `steps`. `given` is what else `Descend` takes. The caller waits for it.
  template <class... Given>
  INLINE void descend(Resident& s, const float (&gradient)[SLOTS], float norm, int steps, Given... given) {
    const Word norm_word = to_word(norm);
    const Descend step(s.pass.constants, s.clock[steps % 2], &norm_word, given...);
    Word result[Descend::RESULTS];
    EACH(slot, SLOTS) {
      Word before[ARRAYS], own = to_word(gradient[slot]);
      EACH(array, ARRAYS) before[array] = to_word(at(array, slot));
      step(before, &own, result);
      EACH(array, ARRAYS) at(array, slot) = from_word<float>(result[array]);
    }
    publish(s.pass.towers[TOWER], [&](int slot) { return at(0, slot); });
    if (threadIdx.x == 0) EACH(i, CLOCK) s.clock[(steps + 1) % 2][i] = result[ARRAYS + i];
  }

  // 0, or NaN if one of this thread's weights is not finite.
  INLINE float zero() {
    float sum = 0;
    EACH(slot, SLOTS) sum += at(0, slot) - at(0, slot);
    return sum;
  }

  // Keeps only a share of the change from what `arrays` hold. It holds a barrier, since several threads may own a weight.
  INLINE void keep(float share, const int* places, const float* const* arrays) {
    int place[SLOTS];
    find_places(places, place);
    EACH(slot, SLOTS) EACH(array, ARRAYS) {
      const float old = read_weight(arrays[array] + Index(blockIdx.x) * WEIGHTS, place[slot]);
      at(array, slot) = old + share * (at(array, slot) - old);
    }
    __syncthreads();
  }

  INLINE void store(const int* places, float* const* arrays) {
    int place[SLOTS];
    find_places(places, place);
    EACH(slot, SLOTS) EACH(array, ARRAYS)
      if (place[slot] >= 0) arrays[array][Index(blockIdx.x) * WEIGHTS + place[slot]] = at(array, slot);
  }
};
