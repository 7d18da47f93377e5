"""When to measure, judge, fix and speak, and what to remember from fit to fit."""
