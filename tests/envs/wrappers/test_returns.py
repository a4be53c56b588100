import gymnasium as gym
import pytest

from klr_rl.envs import ObserveReturn


@pytest.mark.parametrize("env_id", ["MountainCar-v0", "CliffWalking-v1"])
def test_observation_holds_the_return_of_the_present_episode(env_id):
    env = ObserveReturn(gym.make(env_id))
    for _ in range(2):
        observations = [env.reset(seed=0)[0], env.step(0)[0], env.step(0)[0]]
        assert all(observation in env.observation_space for observation in observations)
        returns = [x["return"][0] if isinstance(x, dict) else x[-1] for x in observations]
        assert returns == [0, -1, -2]
