"""Each verb is one function, which the Python API and the command line share."""
