"""Adapters for envs with several players. `core.games` describes the one env that they make."""
