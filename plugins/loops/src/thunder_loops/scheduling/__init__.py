"""From a graph of values to loop nests: what is stored, and which loops run together."""
