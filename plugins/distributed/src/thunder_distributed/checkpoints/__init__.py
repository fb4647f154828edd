"""State dicts and checkpoints of modules whose parameters may be sharded."""
