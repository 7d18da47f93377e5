"""Living in the program's interpreter: its objects, threads, signals and errors."""
