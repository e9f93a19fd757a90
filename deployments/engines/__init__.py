"""The `Engine` deployment: its replica, and the actors that the replica hosts."""
