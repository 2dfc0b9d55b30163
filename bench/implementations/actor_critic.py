"""The update of examples/actor_critic.py, and the same update in PyTorch."""

import copy
from itertools import pairwise

import numpy as np

from bench.timing import Call
from examples import actor_critic as example


def _generate_batch() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.uniform(-1, 1, (example.BATCH_SIZE, n)).astype(np.float32) for n in (3, 1, 1, 3)]


def _repeat_update(update: Call, update_count: int) -> Call:
    def run_updates() -> None:
        for _ in range(update_count):
            update()

    run_updates()
    return run_updates


def prepare_hadamard(update_count: int) -> Call:
    agent, batch = example.Agent(), _generate_batch()
    return _repeat_update(lambda: agent.update(*batch), update_count)


def prepare_torch(update_count: int) -> Call:
    """One thread, fused Adam and a `foreach` soft update: each is faster than the default here."""
    import torch
    from torch import nn

    def create_module(input_count: int, *output: nn.Module) -> nn.Module:
        widths = pairwise([input_count, *example.HIDDEN_WIDTHS, 1])
        modules = [module for pair in widths for module in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*modules[:-1], *output)

    torch.set_num_threads(1)
    actor, critic = create_module(3, nn.Tanh()), create_module(4)
    target_actor, target_critic = copy.deepcopy((actor, critic))
    actor_parameters, critic_parameters = list(actor.parameters()), list(critic.parameters())
    target_parameters = [*target_actor.parameters(), *target_critic.parameters()]
    actor_optimizer, critic_optimizer = (
        torch.optim.Adam(parameters, example.LEARNING_RATE, fused=True)
        for parameters in (actor_parameters, critic_parameters)
    )
    states, actions, rewards, next_states = map(torch.from_numpy, _generate_batch())

    def update() -> None:
        with torch.no_grad():
            next_values = target_critic(torch.cat([next_states, target_actor(next_states)], 1))
        values = critic(torch.cat([states, actions], 1))
        critic_optimizer.zero_grad()
        nn.functional.mse_loss(values, rewards + example.DISCOUNT * next_values).backward()
        critic_optimizer.step()
        actor_optimizer.zero_grad()
        (-critic(torch.cat([states, actor(states)], 1)).mean()).backward(inputs=actor_parameters)
        actor_optimizer.step()
        with torch.no_grad():
            sources = actor_parameters + critic_parameters
            torch._foreach_lerp_(target_parameters, sources, example.TARGET_FRACTION)

    return _repeat_update(update, update_count)
