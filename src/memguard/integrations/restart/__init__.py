"""``on_limit: restart``: saving a fit, ending the process, and resuming in the next one."""
