"""The stored dataset: tokens, plan, padded shards and manifest, and how a stored batch becomes a served one."""
