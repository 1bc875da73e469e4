import flax.linen as nn
import jax
from networks import Critic, Policy, make_critic


class Agent(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return Critic()(obs, Policy(2)(obs))


def run(key):
    obs = jax.random.normal(key, (2, 3))
    agent = Agent()
    variables = agent.init(key, obs)
    target = make_critic().apply({"params": variables["params"]["Critic_0"]}, obs, obs[:, :2])
    return variables, agent.apply(variables, obs), target
