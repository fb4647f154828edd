"""From a Thunder fusion region to loop nests, for code generators."""
