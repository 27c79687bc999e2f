"""One module for each stage of a build. `base` says what a stage is, and `graph.planning` lists them in order."""
