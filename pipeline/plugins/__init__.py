"""Loading steps and backends, the built-in ones and the user's, and reading their signatures."""
