"""How often the tests of chance err, on a seeded grid of noises, shapes and options."""
