// What translated JAX functions call, where C++ has no operator with XLA's meaning.
using Index = unsigned long long;

template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);
template <class T> constexpr unsigned BITS = 8 * sizeof(T);

template <class T> INLINE Word to_word(T x) { return Word(x); }
INLINE Word to_word(float x) { return __float_as_uint(x); }
template <class T> INLINE T from_word(Word word) { return T(word); }
template <> INLINE float from_word<float>(Word word) { return __uint_as_float(word); }
template <class T> INLINE void assign(T& to, Word word) { to = from_word<T>(word); }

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

struct Hash { Word words[2]; };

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
