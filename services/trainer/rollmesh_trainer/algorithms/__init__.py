"""Runs the algorithms of `rollmesh.algorithms`: from rewards to advantages, and on to the loss."""
