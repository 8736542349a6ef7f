"""The review page: one offline file, or served on loopback."""
