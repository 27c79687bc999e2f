"""One module a field type: columns in, ragged arrays out."""
