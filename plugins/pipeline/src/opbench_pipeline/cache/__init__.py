"""A Parquet loader under each cache policy."""
