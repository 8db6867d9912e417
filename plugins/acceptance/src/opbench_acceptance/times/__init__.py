"""Times that were taken elsewhere: a GPU baseline, another run folder, or msprof files."""
