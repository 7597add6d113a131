"""`trace`: record what gapless does while a block, or a whole program, runs."""


def trace() -> None:
    raise NotImplementedError


def trace_program() -> None:
    raise NotImplementedError
