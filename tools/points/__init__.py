"""What keeps gapless right, each with the edit that disables it and the tests that must notice."""

from . import frameworks, line, mailbox, safeguards

POINTS = [*line.POINTS, *frameworks.POINTS, *mailbox.POINTS, *safeguards.POINTS]
