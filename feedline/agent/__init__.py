"""The feed of a landmark DQN: an environment and a replay. `DatasetBuilder` makes both."""
