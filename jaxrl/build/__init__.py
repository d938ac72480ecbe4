"""From a config to the envs, networks, agents and programs that it describes."""
