"""From a plan of loops to the LLVM IR of one kernel."""
