"""Preprocessing of the stored rows, before their components are found."""

# Defining a step is what lists it, so these must be imported before any step is looked up.
import streampca.core.prepare.column_steps
import streampca.core.prepare.row_steps  # noqa: F401
