"""The error that the command line prints without a traceback."""


class UserError(ValueError):
    """A mistake in settings or input. The message names the cause and, if it can, the mend."""
