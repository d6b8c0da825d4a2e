"""Patterns in llguidance's dialect of Lark."""

ANY_TEXT = "/(?s:.*)/"


def without(text: str) -> str:
    """Returns a terminal for any text that does not hold `text`."""
    return f"{ANY_TEXT} & ~/(?s:.*){escape(text)}(?s:.*)/"


def escape(text: str) -> str:
    """Returns a pattern that matches exactly `text`. `re.escape` writes escapes that llguidance rejects."""
    return "(?:" + "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text) + ")"
