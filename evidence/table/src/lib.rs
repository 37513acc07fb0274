//! A run's receipts as a table, in CSV or Parquet.
