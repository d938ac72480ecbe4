// STEPS steps of up to 16 envs in one warp: the warp runs the policy, and each env has a lane for its step.
//
// Needs ENVS, STEPS, `Features` and `Step`. Step's result is the env's next state, then its record.
struct Shared {
  Tower policy;
  Workspace space;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void run(const Buffers& b) {
  Shared& s = *(Shared*)shared_memory;
  const Index member = blockIdx.x;
  // Spare lanes repeat an env of this block, since another block may be storing its own. They store nothing.
  const int own = 16 * blockIdx.y + LANE % 16, env = smaller(own, ENVS - 1);
  const bool real = LANE < 16 && own < ENVS;
  const Features features(b.constants + member * CONSTANTS);
  const Step step(b.constants + member * CONSTANTS);
  Word state[Step::ARGUMENT_0] = {}, draw[Step::ARGUMENT_2] = {}, next_draw[Step::ARGUMENT_2] = {};
  b.envs[member * ENVS + env].read(state);
  b.draws.read(member * STEPS * ENVS + env, next_draw);
  load_towers(&s.policy, 1, b.places, b.weights + member * WEIGHTS);
  __syncwarp();

  NO_UNROLL for (int t = 0; t < STEPS; t++) {
    EACH(i, Step::ARGUMENT_2) draw[i] = next_draw[i];
    b.draws.read((member * STEPS + smaller(t + 1, STEPS - 1)) * ENVS + env, next_draw);  // a step ahead
    Word seen[IN], outputs[OUT], result[Step::RESULTS];
    features(state, seen);
    evaluate<1, (ENVS > 8 ? 2 : 1)>(&s.policy, s.space, seen, outputs);
    if (real) {
      step(state, outputs, draw, result);
      EACH(i, Step::ARGUMENT_0) state[i] = result[i];
      b.records[(member * STEPS + t) * ENVS + env].write(result + Step::ARGUMENT_0);
    }
  }
  if (real) b.envs[member * ENVS + env].write(state);
}
