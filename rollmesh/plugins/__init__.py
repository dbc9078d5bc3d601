"""Loading and running users' code: rewards, agents and losses."""
