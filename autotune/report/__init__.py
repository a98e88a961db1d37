"""The report, as a pure function of what the study database holds."""
