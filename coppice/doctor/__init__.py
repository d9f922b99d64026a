"""`coppice doctor`: checks on a set-up, and a config for a drafter that has none."""
