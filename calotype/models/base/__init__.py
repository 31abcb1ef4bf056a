"""The classes that families derive from, and the state of a request that they work on."""
