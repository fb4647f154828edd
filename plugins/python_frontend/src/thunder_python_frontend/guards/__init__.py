"""The conditions that a prologue checks, and the cache that lets most calls skip most of them."""
