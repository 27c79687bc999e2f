"""Fit, load and run tokenizers. `tokenizers` defines the right ids; the rest of this package gets them sooner."""
