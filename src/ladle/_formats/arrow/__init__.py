"""The formats that pyarrow reads: Arrow IPC and Parquet."""
