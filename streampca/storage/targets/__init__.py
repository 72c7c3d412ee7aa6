"""A target is an output's final name, under which it appears whole or not at all."""
