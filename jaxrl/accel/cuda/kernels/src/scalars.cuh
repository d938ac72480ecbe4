// What translated JAX functions call, where C++ has no operator with XLA's meaning.
using Index = unsigned long long;

#define LANE int(threadIdx.x % 32u)
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
// A loop whose turns a warp's lanes divide among them.
#define DIVIDED(i, count) \
  UNROLL_A_LITTLE for (int first = 0; first < (count); first += 32) if (const int i = first + LANE; i < (count))

template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);
template <class T> constexpr unsigned BITS = 8 * sizeof(T);

template <class T> INLINE Word to_word(T x) { return Word(x); }
INLINE Word to_word(float x) { return __float_as_uint(x); }
template <class T> INLINE T from_word(Word word) { return T(word); }
template <> INLINE float from_word<float>(Word word) { return __uint_as_float(word); }
template <class T> INLINE T zero() { return {}; }

// A NaN wins, so that a run which has diverged is seen to have.
template <class T> INLINE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b || a != a ? a : b; }

template <class T> INLINE T quotient(T a, T b) {
  return b == 0 ? T(-1) : IS_SIGNED<T> && b == T(-1) ? T(0u - Word(a)) : T(a / b);
}
template <class T> INLINE T leftover(T a, T b) {
  return b == 0 ? a : IS_SIGNED<T> && b == T(-1) ? T(0) : T(a % b);
}

// The bits of `x`, with zeros above them.
template <class T> INLINE Word own_bits(T x) { return Word(x) << (32 - BITS<T>) >> (32 - BITS<T>); }
template <class T> INLINE T shift_left(T x, T by) { return Word(by) < BITS<T> ? T(Word(x) << by) : T(0); }
template <class T> INLINE T shift_right_logical(T x, T by) {
  return Word(by) < BITS<T> ? T(own_bits(x) >> by) : T(0);
}
template <class T> INLINE T shift_right_arithmetic(T x, T by) {
  return T(int(Word(x) << (32 - BITS<T>)) >> (32 - BITS<T>) >> smaller(Word(by), BITS<T> - 1));
}
template <class T> INLINE T leading_zeros(T x) { return T(__clz(own_bits(x)) - (32 - BITS<T>)); }

// To an integer type: the nearest that it can hold, towards zero, and 0 for NaN.
template <class T> INLINE T truncated(float x) {
  const T low = IS_SIGNED<T> ? T(1u << (BITS<T> - 1)) : T(0), high = T(~low);
  return x != x ? T(0) : x <= float(low) ? low : x >= float(high) ? high : T(x);
}

struct Hash { Word words[2]; };  // also a random key
INLINE bool same(Hash a, Hash b) { return a.words[0] == b.words[0] && a.words[1] == b.words[1]; }

// Threefry-2x32 with 20 rounds (Salmon et al. 2011), which is JAX's default generator.
INLINE Hash threefry(Word key0, Word key1, Word a, Word b) {
  const Word keys[3] = {key0, key1, key0 ^ key1 ^ 0x1BD11BDAu};
  const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  a += key0, b += key1;
  UNROLL for (int group = 1; group <= 5; group++) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int by = rotations[(group - 1) % 2][i];
      a += b, b = a ^ (b << by | b >> (32 - by));
    }
    a += keys[group % 3], b += keys[(group + 1) % 3] + group;
  }
  return {{a, b}};
}

// One array of a function's argument or result, of SIZE elements. Where the arrays lie side by side
// as words it starts at START, and in a table it is the buffer NUMBER.
template <class T, int N, int FIRST, int COUNT> struct Leaf {
  using Type = T;
  static constexpr int NUMBER = N, START = FIRST, SIZE = COUNT;
};

template <class L> INLINE typename L::Type load(const Word* words, int i) {
  if constexpr (sizeof(typename L::Type) == 8) return {{words[L::START + 2 * i], words[L::START + 2 * i + 1]}};
  else return from_word<typename L::Type>(words[L::START + i]);
}
template <class L> INLINE void store(Word* words, int i, typename L::Type x) {
  if constexpr (sizeof x == 8) words[L::START + 2 * i] = x.words[0], words[L::START + 2 * i + 1] = x.words[1];
  else words[L::START + i] = to_word(x);
}

// A pytree in device memory, with a buffer for each leaf. `table[row]` is one of its rows.
template <class... Leaves> struct Table {
  const void* buffers[sizeof...(Leaves) + 1];
  Index row;
  INLINE Table operator[](Index at) const { Table one = *this; one.row = at; return one; }
  template <class L> INLINE typename L::Type& cell(int i) const {
    return ((typename L::Type*)buffers[L::NUMBER])[row * L::SIZE + i];
  }
  template <class L> INLINE void read_leaf(Word* words) const { EACH(i, L::SIZE) store<L>(words, i, cell<L>(i)); }
  template <class L> INLINE void write_leaf(const Word* words) const { EACH(i, L::SIZE) cell<L>(i) = load<L>(words, i); }
  template <class L> INLINE void prefetch_leaf(int part, int parts) const {
    constexpr int LINE = 128 / sizeof(typename L::Type);
    for (int i = part * LINE; i < L::SIZE + LINE - 1; i += parts * LINE) cache(&cell<L>(smaller(i, L::SIZE - 1)));
  }
  // Asks for one of so many `parts` of the row's cache lines.
  INLINE void prefetch(int part, int parts) const { (prefetch_leaf<Leaves>(part, parts), ...); }
  INLINE void read(Word* words) const { (read_leaf<Leaves>(words), ...); }
  INLINE void write(const Word* words) const { (write_leaf<Leaves>(words), ...); }
};
template <class L, class... Leaves> INLINE typename L::Type load(const Table<Leaves...>& row, int i) {
  return row.template cell<L>(i);
}
template <class L, class... Leaves> INLINE void store(const Table<Leaves...>& row, int i, typename L::Type x) {
  row.template cell<L>(i) = x;
}

// Some leaves of a pytree in one buffer, with rows of WIDTH words. A leaf's NUMBER is its place in a row.
template <int WIDTH, class... Leaves> struct Packed {
  static constexpr int WORDS = WIDTH;
  const Word* buffer;
  template <class L> INLINE void read_leaf(Index row, Word* words) const {
    EACH(i, L::SIZE) words[L::START + i] = buffer[row * WIDTH + L::NUMBER + i];
  }
  INLINE void read(Index row, Word* words) const { (read_leaf<Leaves>(row, words), ...); }
};
