"""C initialisers, as text."""


def braces(*values: object) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def struct(**fields: object) -> str:
    return braces(*(f".{name} = {int(value) if isinstance(value, bool) else value}" for name, value in fields.items()))
