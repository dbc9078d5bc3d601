"""Advantage estimators and policy losses: the built-in ones, and the types that all of them use."""
