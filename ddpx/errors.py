"""The exceptions that ddpx raises."""


class DDPXError(RuntimeError):
    """Base of every error that ddpx raises."""
