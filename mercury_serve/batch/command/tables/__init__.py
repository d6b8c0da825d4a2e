"""The formats of the tables that a job reads and writes: JSON Lines, CSV, Excel and Parquet."""
