"""What every way of attaching memguard to a program shares."""
