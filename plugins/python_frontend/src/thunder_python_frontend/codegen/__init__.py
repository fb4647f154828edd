"""The typed values that the lines of a prologue or an epilogue hold, and the builder that makes a trace of them."""
