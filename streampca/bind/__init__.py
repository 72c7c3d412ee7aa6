"""The one place where options meet inputs: axes, columns and row labels are chosen here."""
