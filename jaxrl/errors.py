"""The errors that jaxrl raises on purpose. Each message names the cause and the fix."""


class JaxrlError(Exception):
    """A failure that the command line reports as a message, without a traceback of its own."""

    exit_status = 1
    """The status with which the command line exits."""


class ConfigError(JaxrlError, ValueError):
    """Bad input: a config, an argument, a folder, or an env that breaks its contract."""

    exit_status = 2
    """The status with which the command line exits."""

    key: str | None = None
    """The dotted config key that is at fault, if there is one."""

    problem: str | None = None
    """With a `key`: the cause and the fix, which follow it in the message."""

    @classmethod
    def at(cls, key: str, problem: str) -> "ConfigError":
        """Make the error for a config key.

        Args:
            key: The dotted key.
            problem: The cause and the fix.
        """
        error = cls(f"{key}: {problem}")
        error.key, error.problem = key, problem
        return error


class EnvError(JaxrlError):
    """A Python env raised or its worker died. The message holds the env's own traceback."""


class StorageError(JaxrlError):
    """The run folder could not be written."""
