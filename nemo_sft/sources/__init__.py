"""Files, folders, URLs, the hub and rows in memory, as chunks of raw rows."""
