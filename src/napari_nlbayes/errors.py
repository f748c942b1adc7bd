"""Telling bad input from our own faults, in one plain sentence."""

import logging


class InputError(ValueError):
    """An image, a file or an option cannot be used. The message names the cause."""


def explain(error: Exception) -> str:
    """Say what went wrong. An error that is our fault is also logged with its traceback."""
    if isinstance(error, MemoryError):
        return (
            "This computer has too little free memory for this image; crop it or use fewer planes."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"Cannot use {error.filename or 'the file'}: {error.strerror.lower()}."
    first_line = str(error).partition("\n")[0]
    if isinstance(error, InputError | ConnectionError):
        return first_line
    logging.getLogger("napari_nlbayes").error("A fault in napari-nlbayes", exc_info=error)
    return f"Something unexpected went wrong ({type(error).__name__}: {first_line})."
