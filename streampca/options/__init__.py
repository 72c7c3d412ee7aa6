"""The options. Nothing here imports anything heavy, since `--help` reads them."""
