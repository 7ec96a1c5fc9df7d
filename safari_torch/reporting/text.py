"""Lines for a terminal. It imports no torch."""


def printable(text: str) -> str:
    """Text that cannot steer a terminal or break a drawing."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def aligned(lines: list[tuple[str, str]]) -> str:
    return "\n".join(printable(f"{name:<15} {text}") for name, text in lines if text)
