"""Numerical code that does not depend on domain adaptation."""
