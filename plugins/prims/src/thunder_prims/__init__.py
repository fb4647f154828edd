"""Thunder's primitive operators, and clang, which adds broadcasting and type promotion."""
