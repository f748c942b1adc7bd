"""Turning an exception into one plain sentence."""


def explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return (
            "This computer has too little free memory for this image; crop it or use fewer planes."
        )
    if isinstance(error, OSError) and error.strerror:
        return f"Cannot use {error.filename or 'the file'}: {error.strerror.lower()}."
    first_line = str(error).partition("\n")[0]
    if isinstance(error, ValueError | ConnectionError):
        return first_line
    return f"Something unexpected went wrong ({type(error).__name__}: {first_line})."
