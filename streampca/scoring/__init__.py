"""A projection takes rows through a model to outputs: to scores, or back from them."""
