"""The cases that fail today, which are expected to. Mending a fault takes it off the list."""


def carries_decimal_commas(door, job, verb):
    """A label of numbers with decimal commas goes to the scores as text."""
    is_read_back = {"regressed": ["inverse"], "selected": ["reduce", "command", "transform", "run"]}
    return door == "CSV in a dialect" and verb in is_read_back.get(job, ())


FAULTS = [carries_decimal_commas]
