"""The mathematics: moments, the eigensolve, the model and its maps. No I/O."""
