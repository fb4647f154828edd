"""Thunder's always-on executors: torch and python."""
