"""The arithmetic for each encoding of a slab other than dense floats, and the choice of one."""
