"""Keeps users' text from being obeyed by a terminal or a spreadsheet."""


def printable(text: str) -> str:
    """`text` with its control and formatting characters spelled out, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def inert(cell: object) -> object:
    """A cell for a CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
