"""A case or a workload that raises is reported like any other result."""


def summarize(error: Exception) -> str:
    """An exception in one line. A compiler's can run to pages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
