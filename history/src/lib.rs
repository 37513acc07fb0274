//! Samples of readings as Parquet files, and the queries over them.
