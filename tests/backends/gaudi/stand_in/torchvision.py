"""optimum-habana imports this undeclared, for a model that no test runs."""

transforms = None
