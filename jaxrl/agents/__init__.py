"""The learning algorithms. Each is written for one member, and never sees an env."""
