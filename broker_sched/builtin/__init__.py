"""The executors that ship with the package, written on the same hooks as anybody's."""
