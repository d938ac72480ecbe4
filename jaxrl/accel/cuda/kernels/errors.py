"""How a kernel declines its arguments, and how it fails."""

from jaxrl.errors import JaxrlError


class Unsupported(JaxrlError):
    """Raised at trace time when a kernel cannot run. The message is the reason, for users."""


class KernelError(JaxrlError):
    """A kernel that applies could not be compiled, or did not agree with XLA."""
