"""`check_dataset` and `inspect_row`, which show users what their data would train."""
