"""Plots, as scikit-learn has them: a `from_...` method computes and draws, and `plot` redraws."""
