"""A pass is one sweep over the rows. It either sums them or maps them to outputs."""
