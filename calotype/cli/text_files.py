"""Reading a text file as any editor saves it."""

import codecs
import os
import sys
from pathlib import Path

from calotype.errors import InvalidRequestError


def read_text(name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark. The name "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(os.path.expanduser(name)).read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        if "\0" in text:  # UTF-16 without its mark
            raise UnicodeError
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeError:
        raise InvalidRequestError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    return text.removesuffix("\x1a")
