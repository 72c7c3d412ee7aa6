"""Tables and folders whose own records say which of their files are current."""
