"""The version and the revision numbers, in a module that imports nothing else."""

__version__ = "0.2.0.dev0"

# A checkpoint counts segments, so it is of no use once they are cut otherwise. Raise this then.
SIZES_REVISION = 6

# Raise this when a file that was read before is to give other values, and have its source say
# that it is `revised`. Its old sums and scores are then made again.
READING_REVISION = 2
