"""A module for each file format. Each defines `read(place, request)`."""
