"""Several players: each team's actor and regime, and all of them as one."""
