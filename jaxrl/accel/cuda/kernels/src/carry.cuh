// A recurrent core's step within the forward pass of wide.cuh.
//
// A sample's carry has CARRY numbers: each tower's states in turn, of CORE_SIZE units each. If CARRY is
// not 0, this needs `Cell`, which is one unit's step.
struct Cell;

// Where a row's carry lies in device memory. A lane reads only the units that it writes.
struct Carry {
  const float* before;  // null if the row has no sample
  float* after;         // null if it is not to be stored
  float keep;           // 0 at the start of an episode, otherwise 1
};

// `locate(row)` gives a row's `Carry`.
template <class Cell, class Locate> struct Core {
  static constexpr int STATES = Cell::ARGUMENT_0, GATES = Cell::ARGUMENT_1;
  Cell cell;
  Locate locate;

  // Makes the operands of the products with the state, for the layers from number I on.
  template <int I = 0> INLINE void show(Wide& s, int row) const {
    using D = Dense<I>;
    if constexpr (D::ROLE == FROM_STATE) {
      const Carry carry = locate(row);
      Spread<D::From::WIDTH> h;
      h.set(carry.before ? CORE_SIZE : 0, [&](int, int unit) { return carry.before[D::OUTPUT + unit] * carry.keep; });
      h.template put<typename D::From>(s, row);
    }
    if constexpr (I + 1 < LAYERS) show<I + 1>(s, row);
  }

  template <class D> INLINE void advance(Wide& s, int row) const {
    const Carry carry = locate(row);
    Spread<D::To::WIDTH> h;
    h.set(carry.before ? CORE_SIZE : 0, [&](int, int unit) {
      Word before[STATES], from_input[GATES], from_state[GATES], after[STATES];
      EACH(i, STATES) before[i] = to_word(carry.before[D::OUTPUT + i * CORE_SIZE + unit] * carry.keep);
      EACH(g, GATES) from_input[g] = to_word(s.z[row][g * CORE_SIZE + unit]);
      EACH(g, GATES) from_state[g] = to_word(s.z[row][D::PADDED + g * CORE_SIZE + unit]);
      cell(before, from_input, from_state, after);
      if (carry.after) EACH(i, STATES) carry.after[D::OUTPUT + i * CORE_SIZE + unit] = from_word<float>(after[i]);
      return from_word<float>(after[0]);
    });
    h.template put<typename D::To>(s, row);
  }
};

// `forward` for a recurrent network. It waits for the input itself.
template <class Locate, class Cell = ::Cell>
INLINE void forward_from_carry(Wide& s, const Half* matrices, const Word* constants, Locate locate) {
  const Core<Cell, Locate> core = {Cell(constants), locate};
  OWN_ROWS(row) core.show(s, row);
  __syncthreads();
  forward<false>(s, matrices, core);
}
