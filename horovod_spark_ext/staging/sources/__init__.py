"""Where the rows to stage come from: Spark, or the Parquet files that a frame only scans."""
