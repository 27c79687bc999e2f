"""`prepad init`: propose a config for a user's files. All the guessing is here, and none in the build."""
