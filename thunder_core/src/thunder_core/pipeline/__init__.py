"""The stages that take a frontend's program to a lowered one."""
