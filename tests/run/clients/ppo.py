import itertools
import math

import gymnasium
import stable_baselines3
import task

steps = itertools.count()
environment = gymnasium.wrappers.TransformReward(
    gymnasium.make("CartPole-v1"), lambda reward: math.nan if task.CORRUPT and next(steps) == 1000 else reward
)
agent = stable_baselines3.PPO("MlpPolicy", environment, n_steps=512, seed=0)  # 80 updates a rollout
agent.learn(1024).save(task.FOLDER / "agent")
agent = stable_baselines3.PPO.load(task.FOLDER / "agent", environment)
task.save(agent.learn(512).policy.state_dict())
