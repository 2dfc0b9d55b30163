"""Swings a pendulum up with DDPG (Lillicrap et al., 2016), an actor-critic method.

The actor's loss is the critic's estimate, so its gradient passes through both networks by `vjp`.

    python examples/actor_critic.py
"""

import numpy as np

import hadamard as hd

BATCH_SIZE, HIDDEN_WIDTHS = 64, (64, 64)
DISCOUNT, TARGET_FRACTION, LEARNING_RATE = 0.98, 0.01, 1e-3
EPISODE_LENGTH, PENDULUM_COUNT, ROUND_COUNT, UPDATES_PER_ROUND = 200, 16, 12, 1000


class Agent:
    def __init__(self, **options):
        self.actor = hd.Network([3, *HIDDEN_WIDTHS, 1], output="tanh", seed=0, **options)
        self.critic = hd.Network([4, *HIDDEN_WIDTHS, 1], seed=1, **options)
        self.target_actor, self.target_critic = self.actor.copy(), self.critic.copy()
        self.optimizer = hd.Adam(LEARNING_RATE)
        self.value_gradient = np.full((BATCH_SIZE, 1), -1 / BATCH_SIZE, np.float32)  # of −mean(Q)

    def update(self, states, actions, rewards, next_states):
        next_actions = self.target_actor.predict(next_states)
        next_values = self.target_critic.predict(np.concat([next_states, next_actions], axis=1))
        targets = rewards + DISCOUNT * next_values
        self.critic.step(np.concat([states, actions], axis=1), targets, optimizer=self.optimizer)

        critic_inputs = np.concat([states, self.actor.predict(states)], axis=1)
        action_gradient = self.critic.vjp(critic_inputs, self.value_gradient).input_gradient[:, 3:]
        gradients = self.actor.vjp(states, action_gradient).gradients
        self.actor.apply_gradients(gradients, optimizer=self.optimizer)

        self.target_actor.update_from(self.actor, TARGET_FRACTION)
        self.target_critic.update_from(self.critic, TARGET_FRACTION)


def run_episodes(actor, rng, noise_std):
    """Return several pendulums' transitions, as rows of state, action, reward, next state."""

    def observe_state():
        return np.hstack([np.cos(angle), np.sin(angle), velocity / 8])

    angle = rng.uniform(-np.pi, np.pi, (PENDULUM_COUNT, 1))  # 0 is upright
    velocity, transitions = np.zeros_like(angle), []
    for _ in range(EPISODE_LENGTH):
        state = observe_state()
        action = np.clip(actor.predict(state) + rng.normal(0, noise_std, angle.shape), -1, 1)
        reward = -(np.arccos(np.cos(angle)) ** 2 + 0.1 * velocity**2) / 10
        velocity = np.clip(velocity + 0.05 * (15 * np.sin(angle) + 6 * action), -8, 8)
        angle = angle + 0.05 * velocity
        transitions.append(np.hstack([state, action, reward, observe_state()]))
    return np.vstack(transitions, dtype=np.float32)


def main():
    agent, rng = Agent(), np.random.default_rng(0)
    replay_buffer = run_episodes(agent.actor, rng, noise_std=1.0)
    print("updates  return")
    for _ in range(ROUND_COUNT):
        transitions = run_episodes(agent.actor, rng, noise_std=0.2)
        print(f"{agent.actor.steps:7}  {transitions[:, 4].sum() / PENDULUM_COUNT:6.1f}")
        replay_buffer = np.vstack([replay_buffer, transitions])
        for _ in range(UPDATES_PER_ROUND):
            batch = replay_buffer[rng.integers(len(replay_buffer), size=BATCH_SIZE)]
            agent.update(*np.hsplit(batch, [3, 4, 5]))


if __name__ == "__main__":
    main()
