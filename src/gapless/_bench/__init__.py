"""The cases of `gapless bench`: one module for each feature, each with a `CASES` table."""
