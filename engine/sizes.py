"""Sizes of memory and files, as the log and the errors write them."""


def gib(size: float) -> str:
    return f"{size / 2**30:.3g} GiB"
