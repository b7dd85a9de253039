"""Forecasts of efficiency, or of any other series."""
