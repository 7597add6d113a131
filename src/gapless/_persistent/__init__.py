"""A kernel that stays resident and answers requests from a mailbox in mapped memory."""
