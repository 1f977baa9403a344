"""What an algorithm is written in: `Rule`, its vocabulary, and the options as changes to a rule."""
