"""Detection of the character encoding of a text file."""

from bs4 import UnicodeDammit


def decode_text(content: bytes) -> str:
    """Decode `content` by its byte-order mark if it has one, otherwise as UTF-8, and failing that as Windows-1252."""
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup
    return "" if text is None else text
