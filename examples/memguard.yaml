# Settings for from_yaml.py. `memguard init` writes a file with every option.

# Confirm a leak after three growing epochs instead of five.
patience: 3

# The program has no use for outputs of earlier epochs, so memguard may discard them.
drop: model.val_outputs

# Save a checkpoint and end cleanly, rather than run out of memory.
memory_limit: 8 GiB
on_limit: stop
