"""The one exception for mistakes that the user can put right."""


class TmacError(ValueError):
    """Says what was given, what is wrong with it and what to do."""
