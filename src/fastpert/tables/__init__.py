"""The span, metric and series tables: their checks, and their CSV and Parquet files."""
