"""Sends a run's settings and results to experiment trackers.

Each tracker's library runs in a process of its own. So it cannot stall training, prompt, print a password or take over
a run that the user has opened, and it can be ended when it hangs.
"""
