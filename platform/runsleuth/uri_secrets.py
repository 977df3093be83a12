"""Hides the passwords and tokens in URIs."""

import re

SECRET = re.compile(
    r"""
      (?: (?<=http://) | (?<=https://) ) [^\s/]+ (?=@)             # On the web, a lone user name is often a token.
    | (?<=://) [^\s:/]* : \S* (?=@)                                # a user and a password
    | (?<=[?&;]) [\w-]* (?:passw|pwd|token|secret|key) [\w-]* = \S*  # a parameter
    """,
    re.IGNORECASE | re.VERBOSE,
)


def masked(text: str) -> str:
    """Return the text with stars in place of each secret in a URI."""
    return SECRET.sub("***", text) if "://" in text else text
