"""Keeps reads from holding up the scheduler, or one user's from holding up another's."""
