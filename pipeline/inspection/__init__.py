"""Look at raw files, builds and datasets. The commands in `cli` only parse options and print."""
