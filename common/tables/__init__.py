"""Reading rows from tables: CSV, JSON, Excel, Parquet and data sets on the hub."""
