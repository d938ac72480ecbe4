"""How a kernel declines its arguments."""

from jaxrl.errors import JaxrlError


class Unsupported(JaxrlError):
    """Raised at trace time when a kernel cannot run. The message is the reason, for users."""
