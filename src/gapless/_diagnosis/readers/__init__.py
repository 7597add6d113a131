"""One file for each kind of profile. A reader raises `ValueError` with the cause of a refusal."""
