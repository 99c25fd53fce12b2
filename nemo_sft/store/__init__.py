"""Prepared datasets: Arrow shards, cache keys, the report, parallel builds."""
