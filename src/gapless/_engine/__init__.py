"""The line on which every verb runs."""
