"""The op that `accelerate` runs attention on. It has no function or module of its own."""
