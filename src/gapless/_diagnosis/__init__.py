"""Why work did not overlap: record spans, read profiles, apply the rules, show the result."""
