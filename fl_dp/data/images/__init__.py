"""Images: public sets, folders and Parquet files, and fixed features of them."""
