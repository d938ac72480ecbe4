"""The built-in agents, one to a file. Each is written against `jaxrl.extend`, like a user's."""
