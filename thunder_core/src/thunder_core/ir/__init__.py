"""The intermediate representation: proxies, symbols, lines and traces, and how they print."""
