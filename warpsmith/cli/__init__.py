"""The command line. Each command parses, calls and prints; slow imports wait until it runs."""
